"""The device of this process and its process group."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distbench.errors import BadInput

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_size: int  # processes on this host
    device: torch.device
    # A gloo group, so that bookkeeping never touches the device or its memory. None outside a run.
    control: Any = None
    device_meshes: dict[Any, Any] = field(default_factory=dict)  # kept, since their groups hold device memory

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def barrier(self) -> None:
        """Returns once every rank's device is idle."""
        self.synchronize()
        if self.world_size > 1:
            dist.barrier(group=self.control)


def choose_device(asked: str, local_rank: int, local_size: int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if asked == "cpu" or (asked == "auto" and accelerator is None):
        return torch.device("cpu")
    if accelerator is None or asked not in ("auto", accelerator.type):
        offered = f"{accelerator.type} and cpu" if accelerator else "only cpu"
        raise BadInput(f"device={asked} is not available: this machine and torch build offer {offered}")
    if local_size > (count := torch.accelerator.device_count()):
        raise BadInput(
            f"{local_size} processes for {count} {accelerator.type} device(s): "
            f"use --nproc-per-node {count} or fewer, or device=cpu"
        )
    return torch.device(accelerator.type, local_rank)


def join(asked_device: str, timeout_s: float) -> Ranks:
    """Joins the group that torchrun describes, or makes a group of one without it."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = choose_device(asked_device, int(os.environ.get("LOCAL_RANK", 0)), local_size)
    backend = "gloo"
    if device.type not in ("cpu", "mps"):
        torch.accelerator.set_device_index(device.index)
        # gloo stays, for the shards that cpu_offload keeps on the host.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    timeout = timedelta(seconds=timeout_s)
    # A device mesh makes its groups with these defaults, and takes no timeout of its own.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    control = dist.new_group(backend="gloo", timeout=timeout)
    return Ranks(dist.get_rank(), dist.get_world_size(), local_size, device, control)
