"""Connects the ranks: the interface that gloo uses, and the process groups of a run."""

import os
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from distbench.common.network import interface_towards, is_loopback, resolve
from distbench.common.processes import raise_open_file_limit
from distbench.errors import BadInput

_NAME_WAIT_S = 30  # a new host's name may take a moment to reach the name server
_OTHER_FILES = 64  # that a rank has open beside gloo's sockets


def start_groups(backend: str, local_size: int, timeout: timedelta, on_demand: bool) -> Any:
    """Starts the default group, and returns a gloo group of all ranks for bookkeeping.

    gloo opens a socket to every peer for each group. With `on_demand`, only the bookkeeping group does, and
    the others connect two ranks when those first exchange a CPU tensor.
    """
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    needed = (1 if on_demand else 2) * world_size + _OTHER_FILES
    if (limit := raise_open_file_limit()) < needed:
        raise BadInput(
            f"{world_size} ranks need {needed} open files each, and `ulimit -Hn` allows {limit} on "
            f"{socket.gethostname()}; ask for a higher limit"
        )
    master = _master_address() if world_size > local_size else "127.0.0.1"
    store: dist.Store = dist.HashStore()
    if world_size > 1:
        store = dist.PrefixStore("distbench", next(dist.rendezvous("env://", timeout=timeout))[0])
    if world_size > local_size:
        master = _as_other_hosts_see_it(master, store, rank == world_size - 1)
    # gloo would look up this host's name, and take loopback if that fails.
    if interface := interface_towards(master):
        _tell_gloo("GLOO_SOCKET_IFNAME", interface)

    # A device mesh makes its groups with these defaults, and takes no timeout of its own.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
    _tell_gloo("TORCH_GLOO_LAZY_INIT", str(int(on_demand)))
    dist.init_process_group(
        backend, store=store, rank=rank if world_size > 1 else 0, world_size=world_size, timeout=timeout
    )
    _tell_gloo("TORCH_GLOO_LAZY_INIT", "0")  # so that a broken link shows now, and not in a step
    control = dist.new_group(backend="gloo", timeout=timeout)
    _tell_gloo("TORCH_GLOO_LAZY_INIT", str(int(on_demand)))
    return control


def _master_address() -> str:
    name, end = os.environ.get("MASTER_ADDR"), time.monotonic() + _NAME_WAIT_S
    if not name:
        raise BadInput("WORLD_SIZE is set and MASTER_ADDR is not; start the ranks with torchrun")
    while (address := resolve(name)) is None:
        if time.monotonic() > end:
            raise BadInput(
                f"MASTER_ADDR={name} does not resolve on {socket.gethostname()}; give torchrun the first "
                "host's IP address as --master-addr, or each host's own as --local-addr with --rdzv-endpoint"
            )
        time.sleep(1)
    return address


def _as_other_hosts_see_it(master: str, store: dist.Store, on_last_host: bool) -> str:
    """Many hosts resolve their own name to loopback, so the first one learns its address from the last."""
    if on_last_host:
        store.set("master_address", master)
    return store.get("master_address").decode() if is_loopback(master) else master


def _tell_gloo(name: str, value: str) -> None:
    """Sets a variable for torch's C++ alone, unless the user has. A result lists those of os.environ."""
    if not os.environ.get(name):
        os.putenv(name, value)
