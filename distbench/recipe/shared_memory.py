"""FSDP's all-gather and reduce-scatter through shared memory, for CPU ranks on one host.

gloo sends both through sockets, and reduces the whole gradient on every rank to keep one part of it.
"""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.profiler import record_function

from distbench.errors import BadInput
from distbench.runtime.ranks import Ranks

FOLDER = "/dev/shm"
WINDOW_BYTES = 8 * 2**20  # for all ranks; data passes through it in rounds
MOST_RANKS = 16  # beyond, a round would carry too little
_ALIGNMENT = 64


@dataclass
class _Window:
    """Two halves take turns, so one barrier a round keeps writers from overtaking readers."""

    memory: Tensor
    ranks: Ranks
    rounds: int = 0

    def capacity(self, dtype: torch.dtype, slots: int) -> int:
        return WINDOW_BYTES // 2 // slots // _ALIGNMENT * _ALIGNMENT // dtype.itemsize

    def next_slots(self, dtype: torch.dtype, *shape: int) -> Tensor:
        self.rounds += 1
        return self.memory.view(2, -1)[self.rounds % 2].view(dtype)[: torch.Size(shape).numel()].view(shape)


_open: list[_Window] = []  # an operator's arguments cannot carry it


@torch.library.custom_op("distbench::allgather", mutates_args=["whole"])
def _all_gather(whole: Tensor) -> None:
    """FSDP has put this rank's part in its place already."""
    window, ranks = _open[-1], _open[-1].ranks
    for parts in whole.view(ranks.world_size, -1).split(window.capacity(whole.dtype, ranks.world_size), 1):
        slots = window.next_slots(whole.dtype, *parts.shape)
        slots[ranks.rank].copy_(parts[ranks.rank])
        ranks.line_up()
        for peer in _peers(ranks):
            parts[peer].copy_(slots[peer])


@torch.library.custom_op("distbench::reduce_scatter", mutates_args=["own"])
def _reduce_scatter(own: Tensor, whole: Tensor, average: bool) -> None:
    window, ranks = _open[-1], _open[-1].ranks
    size, rank = ranks.world_size, ranks.rank
    most = window.capacity(whole.dtype, size * (size - 1))
    for total, parts in zip(own.split(most), whole.view(size, -1).split(most, 1), strict=True):
        slots = window.next_slots(whole.dtype, size, size - 1, len(total))  # by receiver, then by distance
        for distance, peer in enumerate(_peers(ranks)):
            slots[peer, distance].copy_(parts[peer])
        ranks.line_up()
        torch.add(parts[rank], slots[rank, 0], out=total)
        for received in slots[rank, 1:]:
            total += received
        if average:
            total /= size


def _peers(ranks: Ranks) -> list[int]:
    return [(ranks.rank + distance) % ranks.world_size for distance in range(1, ranks.world_size)]


class _Collectives:
    """What FSDP asks of a custom collective."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any = None, **_: Any) -> None:
        with record_function("shared_memory:collective"):
            if op is None:
                _all_gather(output_tensor)
            elif op in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
                _reduce_scatter(output_tensor, input_tensor, op == dist.ReduceOp.AVG)
            else:
                raise NotImplementedError(f"a reduce-scatter with {op}")


def _map_window(ranks: Ranks) -> Tensor:
    path, memory, problem = None, None, None
    try:
        if ranks.rank == 0:
            descriptor, path = tempfile.mkstemp(prefix="distbench-", dir=FOLDER)
            with open(descriptor, "wb") as stream:
                stream.write(bytes(WINDOW_BYTES))  # a full file system must fail here, not by SIGBUS later
    except OSError as error:
        problem = error.strerror
    path, problem = ranks.gather((path, problem))[0]
    if path and not problem:
        if os.path.exists(path):
            memory = torch.from_file(path, shared=True, size=WINDOW_BYTES, dtype=torch.uint8)
        else:
            problem = "the ranks do not share it"
    problems = set(ranks.gather(problem)) - {None}
    if path and ranks.rank == 0:
        with suppress(OSError):
            os.unlink(path)  # the mappings stay, and nothing is left behind however the run ends
    if problems or memory is None:
        raise BadInput(f"cannot use {FOLDER}: {problems.pop()}; set tuned.shared_memory=false")
    return memory


def use_shared_memory(module: torch.nn.Module, ranks: Ranks) -> None:
    _open[:] = [_Window(_map_window(ranks), ranks)]
    collectives: Any = _Collectives()
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            unit.set_custom_all_gather(collectives)
            unit.set_custom_reduce_scatter(collectives)
