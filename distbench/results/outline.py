"""What a script needs to know of a model to build it and to make a batch, found without any weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outline:
    model_class: str = ""  # of transformers
    config_class: str | None = None  # None if the config is read from the hub
    config: dict[str, Any] = field(default_factory=dict)
    builds_on_meta: bool = False
    vocabulary: int | None = None  # if a batch is tokens that are their own labels
    leaves_out_images: bool = False
    # Otherwise its shapes, each with the end of its range of whole numbers or None, and its other entries.
    tensors: dict[str, tuple[list[int], int | None]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
