"""Tells the attention of a model of transformers where its packed examples begin.

Such a model asks a registry for its masks, and hands them to a function from another. The entries here
stand in front of transformers' own, and act only while a packed batch is in the model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from distbench.config.schema import Config
from distbench.data.examples import EXAMPLE_IDS
from distbench.errors import BadInput
from distbench.runtime.packed_attention import packed_attention
from distbench.transforms.attention import WRITTEN_IN_TORCH

_NEEDS_SCORES = ("softcap", "s_aux", "position_bias")


class Boundaries(NamedTuple):
    """Takes the place of the mask under sdpa."""

    cu_seqlens: Tensor
    window: int | None


@dataclass
class _Packed:
    """The batch that is in the model. Masks are made in the root's forward, and never recomputed."""

    batch: tuple[Tensor, Tensor, Tensor] | None = None  # example ids, positions and cu_seqlens
    sparse: bool = False  # the model's attention takes Boundaries
    asked: bool = False  # for a mask


_now = _Packed()


def find_way(module: Any, config: Config) -> Literal["apart", "masked", "kernel"]:
    """Whether the examples attend apart, under a dense mask, or in a kernel that takes their boundaries."""
    name = _implementation(module) if config.attention == "auto" else config.attention
    chunk = getattr(module.config.get_text_config(), "attention_chunk_size", None) or config.seq_len
    if name == "sdpa" and _uses_registry(module) and chunk >= config.seq_len:
        return "apart"
    return "masked" if name in WRITTEN_IN_TORCH else "kernel"


def apply(module: Any) -> None:
    name = _implementation(module)
    flash, sparse = "flash" in name, name == "sdpa" and _uses_registry(module)
    _stand_in_front(name)

    def enter(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        ids, cu_seqlens = kwargs.pop(EXAMPLE_IDS), kwargs.pop("cu_seqlens")
        _now.batch, _now.sparse, _now.asked = (ids, kwargs["position_ids"], cu_seqlens), sparse, False
        # A router's auxiliary loss reads the mask. It also keeps transformers from looking for the examples
        # itself, which waits for the device.
        kwargs["attention_mask"] = (ids > 0).long()
        if flash:
            kwargs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cu_seqlens)
            kwargs |= dict.fromkeys(("max_length_q", "max_length_k"), ids.shape[1])
        return args, kwargs

    def leave(_: nn.Module, _inputs: Any, output: Any) -> None:
        _now.batch = None
        if output is not None and not _now.asked:
            raise BadInput(
                f"packing=pack cannot keep the examples of {type(module).__name__} apart: it makes its "
                "attention mask by itself; use packing=pad"
            )

    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(leave, always_call=True)


def _implementation(module: Any) -> str:
    return module.config.get_text_config()._attn_implementation


def _uses_registry(module: Any) -> bool:
    return module._can_set_attn_implementation()


@cache
def _stand_in_front(name: str) -> None:
    if name in AttentionMaskInterface():
        AttentionMaskInterface.register(name, partial(_mask, name, AttentionMaskInterface()[name]))
    if name == "sdpa":
        AttentionInterface.register(name, partial(_sdpa, AttentionInterface()[name]))


def _mask(name: str, stock: Callable[..., Any], /, *args: Any, **asked: Any) -> Any:
    if _now.batch is None:
        return stock(*args, **asked)
    (ids, positions, cu_seqlens), _now.asked = _now.batch, True
    if "flash" in name:
        return None
    window, alone = asked.get("local_size"), asked["mask_function"]
    chunked = (
        window == getattr(asked.get("config"), "attention_chunk_size", 0)
        and (window or math.inf) < ids.shape[1]
    )
    # A model that may skip its mask has nothing in it but causality and a window.
    if _now.sparse and asked.get("allow_is_causal_skip") and not chunked:
        return Boundaries(cu_seqlens, window)

    def within_examples(row: Any, head: Any, query: Any, key: Any) -> Tensor:
        same = ids[row, query] == ids[row, key]
        return same & alone(row, head, positions[row, query], positions[row, key])

    skips = {key: False for key in asked if key.endswith("_skip")}
    return stock(*args, **asked | skips | {"mask_function": within_examples, "attention_mask": None})


def _sdpa(
    stock: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(attention_mask, Boundaries):
        if not args and all(kwargs.get(name) is None for name in _NEEDS_SCORES):
            scale, dropout = kwargs.get("scaling"), kwargs.get("dropout", 0.0)
            return packed_attention(query, key, value, *attention_mask, scale, dropout), None
        attention_mask = _dense(attention_mask, len(query), query.shape[2])
    return stock(module, query, key, value, attention_mask, *args, **kwargs)


def _dense(boundaries: Boundaries, rows: int, length: int) -> Tensor:
    place = torch.arange(rows * length, device=boundaries.cu_seqlens.device).view(rows, 1, length)
    example = torch.bucketize(place, boundaries.cu_seqlens, right=True)
    behind = place[:1, ..., None] - place[:1, :, None]
    return (
        (example[..., None] == example[:, :, None]) & (behind >= 0) & (behind < (boundaries.window or length))
    )
