"""Count sketches: a tensor of any size, folded with random signs into a few thousand numbers.

Every element takes part, and lengths and angles are kept to about 1%. A sketch is linear, so those of the
shards add up to that of the whole. The check therefore holds neither two models' gradients nor a whole one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from distbench.models.cuts import Cut, divide, whole_positions

BUCKETS = 2**13  # a tensor with no more elements is kept as it is
CHUNK_ELEMENTS = 2**19
_GOLDEN = 2654435761  # about 2**32 over the golden ratio, which scatters neighbouring integers


@dataclass(frozen=True)
class Sketch:
    values: Tensor  # fp64, on the CPU
    shape: tuple[int, ...]  # of the whole tensor
    infinities: tuple[int, int] = (0, 0)  # negative and positive ones, which count as 0 in `values`
    resting: bool = False  # state that the pass did not change

    def scaled(self, factor: float) -> "Sketch":
        return replace(self, values=self.values * factor)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sketch(tensor: Tensor) -> Sketch:
    """Sketches an output or a buffer. Masks hold infinities, so these are counted apart."""
    tensor = as_real(tensor.detach().to_dense())
    values = _fold(tensor, 0, tensor.numel())
    if values.isfinite().all():
        return Sketch(values, tuple(tensor.shape))
    infinities = int(tensor.isneginf().sum()), int(tensor.isposinf().sum())
    finite = tensor.nan_to_num(math.nan, 0, 0)
    return Sketch(_fold(finite, 0, tensor.numel()), tuple(tensor.shape), infinities)


def sketch_choices(choices: Tensor) -> Sketch:
    """Sketches integers that name things, so that any two different ones are about as far apart."""
    return sketch((choices.long() * _GOLDEN + 2**30) % 2**32 - 2**31)


def sketch_part(part: Tensor | None, shape: tuple[int, ...], start: int = 0) -> Sketch:
    """Sketches the elements from `start` on of a gradient of that shape. The rest, and None, count as 0."""
    part = torch.zeros(0) if part is None else as_real(part.detach().to_dense())
    return Sketch(_fold(part, start, math.prod(shape)), shape)


def sketch_cut(part: Tensor | None, shape: tuple[int, ...], start: int, cuts: Sequence[Cut]) -> Sketch:
    """The same for a gradient that is cut, where `start` counts in this rank's part of it."""
    total = math.prod(shape)
    device = torch.device("cpu") if part is None else part.device
    sums = torch.zeros(min(total, BUCKETS), dtype=torch.float64, device=device)
    for chunk, positions in () if part is None else placed_chunks(part.detach(), shape, start, cuts):
        signed = chunk.double()
        if total > BUCKETS:
            chunks, inside = divide(positions, CHUNK_ELEMENTS)
            first_signs = divide(chunks * _GOLDEN, CHUNK_ELEMENTS)[1]
            signed = signed * _signs(device, CHUNK_ELEMENTS)[first_signs + inside]
        sums.index_add_(0, divide(positions, BUCKETS)[1], signed)
    return Sketch(sums.cpu(), shape)


def placed_chunks(
    part: Tensor, shape: tuple[int, ...], start: int, cuts: Sequence[Cut]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the elements of a shard, with their positions in the flattened whole."""
    for chunk in part.flatten().split(CHUNK_ELEMENTS):
        own = torch.arange(start, start + len(chunk), device=chunk.device)
        yield chunk, whole_positions(own, shape, cuts)
        start += len(chunk)


def _fold(part: Tensor, start: int, total: int) -> Tensor:
    device = torch.device("cpu") if part.device.type == "mps" else part.device  # MPS has no fp64
    flat, end = part.flatten(), start + part.numel()
    if total <= BUCKETS:
        return F.pad(flat.cpu().double(), (start, total - end))
    sums = torch.zeros(BUCKETS, dtype=torch.float64, device=device)
    position = start
    while position < end:
        chunk, inside = divmod(position, CHUNK_ELEMENTS)
        count = min(CHUNK_ELEMENTS - inside, end - position)
        first_sign = chunk * _GOLDEN % CHUNK_ELEMENTS + inside
        signs = _signs(device, CHUNK_ELEMENTS)[first_sign : first_sign + count]
        signed = flat[position - start : position - start + count].to(device) * signs
        if inside % BUCKETS or count % BUCKETS:
            signed = F.pad(signed, (inside % BUCKETS, -(inside + count) % BUCKETS))
        sums += signed.view(-1, BUCKETS).sum(0)
        position += count
    return sums.cpu()


@cache
def _signs(device: torch.device, chunk_elements: int) -> Tensor:
    """Each chunk takes another window of these."""
    bits = torch.randint(2, (2 * chunk_elements,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, torch.float64)


def forget_signs() -> None:
    """Frees them, or the next run in this process would count them as its memory."""
    _signs.cache_clear()
