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
    lengths: Tensor | None = None  # the real tokens of each row, unless all are full
    positions: Tensor | None = None  # their sum over the real tokens, if the batch has any

    def tokens_and_pairs(self) -> tuple[int, int]:
        """Pairs are of a query and a key in one example. On a GPU, ask only once the step has ended there."""
        lengths = [self.length] * self.rows if self.lengths is None else self.lengths.tolist()
        tokens, pairs = sum(lengths), sum([length * length for length in lengths])
        if self.positions is None:
            return tokens, pairs
        # Packed examples count their positions anew, and the first n odd numbers add up to n squared.
        return tokens, min(pairs, 2 * int(self.positions) + tokens)


def micro_batches(batch: Any) -> list[Any]:
    """A list with tensors in it is one batch, as a DataLoader makes it of (inputs, targets)."""
    if not isinstance(batch, list | tuple) or not batch or isinstance(batch[0], Tensor):
        return [batch]
    return [batch[0]] if any(isinstance(each, Tensor) for each in batch) else list(batch)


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
        grid[0], grid[1], others, *_real(tensors.get("attention_mask"), tensors.get("position_ids"), grid)
    )


def _is_another_input(key: object, tensor: Tensor, grid: torch.Size | None) -> bool:
    return tensor.dim() > 1 and tensor.shape[:2] != grid and key not in ("attention_mask", "position_ids")


def _real(mask: Tensor | None, positions: Tensor | None, grid: torch.Size) -> list[Tensor | None]:
    mask = mask if mask is not None and mask.shape == grid else None
    sums = [None if mask is None else mask.count_nonzero(1), None]
    if positions is not None and positions.shape == grid:
        sums[1] = (positions if mask is None else positions * (mask != 0)).sum()
    return [
        each if each is None or each.is_cpu else each.to("cpu", non_blocking=each.is_cuda) for each in sums
    ]
