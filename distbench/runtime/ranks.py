"""The device of this process and its process group."""

import os
import socket
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distbench.errors import BadInput
from distbench.runtime.groups import start_groups

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    local_size: int  # processes on this host
    device: torch.device
    # A gloo group, so that bookkeeping never touches the device or its memory. None outside a run.
    control: Any = None
    groups: dict[Any, Any] = field(default_factory=dict)  # of the meshes, kept since each holds device memory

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
    if accelerator is None and asked in ("auto", "cuda") and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        raise BadInput(
            f"SLURM gave this job GPUs, but torch {torch.__version__} sees none on {socket.gethostname()}; "
            "look at torch's build, the driver and the container's options, or use device=cpu"
        )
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
    control = start_groups(backend, local_size, timedelta(seconds=timeout_s), on_demand=backend != "gloo")
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), local_size, device, control)
    if "LOCAL_WORLD_SIZE" in os.environ:
        return ranks
    # Other launchers than torchrun do not say it, and each rank would count as a node.
    return replace(ranks, local_size=ranks.gather(socket.gethostname()).count(socket.gethostname()))
