"""FSDP's all-gather and reduce-scatter through shared memory, for CPU ranks on one host.

gloo sends both through sockets, and reduces the whole gradient on every rank to keep one part of it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.profiler import record_function

from distbench.recipe.window import Window, open_window
from distbench.runtime.ranks import Ranks

TRACED_AS = "shared_memory:collective"
_open: list[Window] = []  # an operator's arguments cannot carry it


def _rounds(lengths: Sequence[int], most: int) -> Iterator[list[tuple[int, slice, int]]]:
    """Deals tensors of these lengths out to slots: (which tensor, its stretch, its place in the slot)."""
    pieces, used = [], 0
    for index, length in enumerate(lengths):
        start = 0
        while start < length:
            count = min(length - start, most - used)
            pieces.append((index, slice(start, start + count), used))
            start, used = start + count, used + count
            if used == most:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces


@torch.library.custom_op("distbench::allgather", mutates_args=["wholes"])
def all_gather(wholes: list[Tensor], owns: list[Tensor]) -> None:
    """Each whole has a row for each rank. This rank's may be in its place already."""
    [window] = _open
    most = window.capacity(wholes[0].dtype, window.size)
    for pieces in _rounds([len(own) for own in owns], most):
        slots = window.next_slots(wholes[0].dtype, window.size, most)
        for index, stretch, place in pieces:
            own = owns[index][stretch]
            slots[window.rank, place : place + len(own)].copy_(own)
            wholes[index][window.rank, stretch].copy_(own)
        window.barrier()
        for (index, stretch, place), peer in product(pieces, window.peers):
            part = wholes[index][peer, stretch]
            part.copy_(slots[peer, place : place + len(part)])


@torch.library.custom_op("distbench::reduce_scatter", mutates_args=["own"])
def reduce_scatter(own: Tensor, wholes: list[Tensor], message: Tensor, average: bool) -> None:
    """Splits each whole by its first dimension, as FSDP does, so the last ranks' parts may be short.

    `own` takes this rank's parts, each padded. `message` has the size of all ranks', for those who count.
    """
    [window] = _open
    size, rank = window.size, window.rank
    lengths = [math.ceil(len(whole) / size) * whole.shape[1:].numel() for whole in wholes]
    parts = [
        [flat[receiver * length : (receiver + 1) * length] for receiver in range(size)]
        for flat, length in zip(map(torch.flatten, wholes), lengths, strict=True)
    ]
    totals, most = own.split(lengths), window.capacity(own.dtype, size * (size - 1))
    for pieces in _rounds(lengths, most):
        slots = window.next_slots(own.dtype, size, size - 1, most)  # by receiver, then by distance
        for (index, stretch, place), (distance, peer) in product(pieces, enumerate(window.peers)):
            part = parts[index][peer][stretch]
            slots[peer, distance, place : place + len(part)].copy_(part)
        window.barrier()
        for index, stretch, place in pieces:
            part = parts[index][rank][stretch]
            first, *others = slots[rank, :, place : place + len(part)]
            total = torch.add(part, first, out=totals[index][stretch][: len(part)])
            for received in others:
                total += received
            if average:
                total /= size


class Collectives:
    """What FSDP asks of a custom collective."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, op: Any = None, **_: Any) -> None:
        with record_function(TRACED_AS):
            if op is None:
                all_gather([output_tensor.view(-1, len(input_tensor))], [input_tensor])
            else:
                reduce_scatter(output_tensor, [input_tensor], input_tensor, averages(op))


def averages(op: Any) -> bool:
    if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
        raise NotImplementedError(f"a reduce-scatter with {op}")
    return op == dist.ReduceOp.AVG


def use_shared_memory(module: torch.nn.Module, ranks: Ranks, gather: Any, reduce: Any) -> None:
    if ranks.control is not None:  # a plan's rank has no peers, and its ledger takes the operators
        while _open:
            _open.pop().close()
        _open.append(open_window(ranks))
    for unit in module.modules():
        if isinstance(unit, FSDPModule):
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(reduce)
