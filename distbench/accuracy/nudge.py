"""Moves a live model's weights by about one unit of rounding, and back, without a copy of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from distbench.accuracy.sketch import CHUNK_ELEMENTS, as_real
from distbench.parallel.strategy import local, reshard

_FP32_UNITS = 8  # fp32 products add up thousands of terms, so one unit would be less than their rounding
_INTEGERS = {2: torch.int16, 4: torch.int32}


@contextmanager
def nudged(model: nn.Module, products: torch.dtype, seed: int) -> Iterator[None]:
    """Flips the last bits that the matrix products see, at random. Flipping them again undoes it exactly."""
    _flip(model, products, seed)
    yield
    _flip(model, products, seed)


def _flip(model: nn.Module, products: torch.dtype, seed: int) -> None:
    reshard(model)
    unit = torch.finfo(products).eps * (_FP32_UNITS if products == torch.float32 else 1)
    generator = torch.Generator().manual_seed(seed)  # alike on all ranks, so that replicas stay alike
    for parameter in model.parameters():
        weight = as_real(local(parameter))
        if not weight.is_floating_point() or weight.element_size() not in _INTEGERS:
            continue
        limits, integer = torch.finfo(weight.dtype), _INTEGERS[weight.element_size()]
        size = min(weight.numel(), CHUNK_ELEMENTS)
        flips = torch.randint(max(1, int(2 * unit / limits.eps)), (size,), generator=generator, dtype=integer)
        flips = flips.to(weight.device)
        for chunk in weight.view(-1).split(CHUNK_ELEMENTS):
            # Not zeros or infinities. The exponent never changes, so the same elements are chosen again.
            ordinary = chunk.isfinite() & (chunk.abs() >= limits.tiny)
            chunk.view(integer).bitwise_xor_(flips[: len(chunk)] * ordinary)
