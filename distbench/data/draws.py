"""What the makers of all kinds of batch have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Batch = dict[str, Any]
IGNORED_LABEL = -100


@dataclass(frozen=True)
class Draw:
    """What a maker of batches draws on."""

    model: Any  # the model's own config
    rows: int
    length: int
    generator: torch.Generator
    tokens: Callable[[int], Tensor]  # rows of that many tokens
    mask_token: int

    @property
    def vocabulary(self) -> int:
        return text_config(self.model).vocab_size

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.rows, *shape, generator=self.generator)


@dataclass(frozen=True)
class Kind:
    make: Callable[[Draw], Batch]
    token_unit: str  # what one token is
    row_tokens: Callable[[int], int] = lambda length: length
    notes: tuple[str, ...] = ()
    min_length: int = 1
    has_length: bool = True  # false if a row is the same at every seq_len


def targets(draw: Draw, labels: Tensor) -> Batch:
    start = getattr(draw.model, "decoder_start_token_id", None) or 0
    shifted = torch.cat([torch.full((draw.rows, 1), start), labels[:, :-1]], dim=1)
    return {"decoder_input_ids": shifted, "labels": labels.contiguous()}


def text_config(model: Any) -> Any:
    """The config of the part that reads tokens."""
    parts = (getattr(model, name, None) for name in ("text_config", "encoder", "decoder"))
    return next((part for part in parts if hasattr(part, "vocab_size")), model)
