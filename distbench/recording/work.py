"""Counts what a user's batches hold, without ever waiting for the device."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

_TOKENS = ("input_ids", "inputs_embeds")


@dataclass(slots=True)
class Work:
    """Of one micro-batch."""

    rows: int
    length: int  # 0 if nothing in it is a token
    others: int  # the elements of its other inputs, such as images, whose cost is not that of a token
    counts: Tensor | None = None  # of real tokens and of their pairs in attention, unless all rows are full

    def tokens_and_pairs(self) -> tuple[int, int]:
        """On a GPU, only once the step has ended there."""
        if self.counts is None:
            return self.rows * self.length, self.rows * self.length**2
        tokens, pairs = self.counts.tolist()
        return tokens, min(pairs, self.rows * self.length**2)


def micro_batches(batch: Any) -> list[Any]:
    """A list of tensors is one batch, as a DataLoader makes it of (inputs, targets)."""
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], Tensor):
        return list(batch)
    return [batch]


def count(batch: Any) -> Work | None:
    """None if it holds no tensor with rows."""
    if isinstance(batch, Tensor):
        batch = (batch,)
    if isinstance(batch, list | tuple):
        batch = dict(enumerate(batch))
    elif is_dataclass(batch):
        batch = vars(batch)
    if not isinstance(batch, Mapping):
        return None
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.dim()}
    name = next((key for key in (*_TOKENS, *tensors) if key in tensors and key != "labels"), None)
    if name is None:
        return None
    main = tensors[name]
    has_tokens = main.dim() > 1 and (name in _TOKENS or (main.dim() == 2 and not main.is_floating_point()))
    grid = main.shape[:2] if has_tokens else None
    others = sum(each.numel() for key, each in tensors.items() if _is_another_input(key, each, grid))
    if grid is None:
        return Work(len(main), 0, others)
    return Work(
        grid[0], grid[1], others, _real(tensors.get("attention_mask"), tensors.get("position_ids"), grid)
    )


def _is_another_input(key: object, tensor: Tensor, grid: torch.Size | None) -> bool:
    return tensor.dim() > 1 and tensor.shape[:2] != grid and key not in ("attention_mask", "position_ids")


def _real(mask: Tensor | None, positions: Tensor | None, grid: torch.Size) -> Tensor | None:
    real = mask != 0 if mask is not None and mask.shape == grid else None
    lengths = None if real is None else real.sum(1)
    if positions is not None and positions.shape == grid:
        # Packed examples count their positions anew, and the first n odd numbers add up to n squared.
        odd = 2 * positions + 1
        tokens = positions.new_full((), grid.numel()) if lengths is None else lengths.sum()
        counts = torch.stack([tokens, (odd if real is None else odd * real).sum()])
    elif lengths is not None:
        counts = torch.stack([lengths.sum(), lengths.square().sum()])
    else:
        return None
    return counts.to("cpu", non_blocking=counts.is_cuda)
