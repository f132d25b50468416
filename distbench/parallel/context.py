"""parallel.context: each rank takes a stretch of every row, as in DeepSpeed-Ulysses.

Around attention, an all-to-all trades its stretch of all heads for the whole row of some heads. The model's
own kernel and mask then run unchanged, so windows, capped scores and packed examples need nothing more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from distbench.parallel.collectives import exchange, own_piece
from distbench.parallel.mesh import Line

_LINE = "_distbench_context"


@dataclass
class _Rows:
    """Masks are made in the root's forward, and never recomputed."""

    length: int | None = None  # of the whole rows that are in the model


_now = _Rows()


def apply(module: Any, line: Line) -> None:
    """The module then takes whole rows, and returns what belongs to this rank's stretch."""
    _stand_in_front_of_attention()
    _stand_in_front_of_masks(module.config.get_text_config()._attn_implementation)
    for part in module.modules():
        vars(part)[_LINE] = line
    whole_forward = module.forward

    @wraps(whole_forward)
    def forward(*, input_ids: Tensor, position_ids: Tensor | None = None, **inputs: Any) -> Any:
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        if torch.compiler.is_compiling():  # or transformers would look for examples in this stretch alone
            inputs.setdefault("attention_mask", torch.ones_like(input_ids))
        _now.length = input_ids.shape[1]
        try:
            own = own_piece(input_ids, line, 1)
            return whole_forward(input_ids=own, position_ids=_own_positions(position_ids, line), **inputs)
        finally:
            _now.length = None

    module.forward = forward


def degree_of(module: nn.Module) -> int:
    return vars(module)[_LINE].size if _LINE in vars(module) else 1


def _own_positions(position_ids: Tensor, line: Line) -> Tensor:
    return own_piece(position_ids, line, 1)


@cache
def _stand_in_front_of_masks(name: str) -> None:
    from transformers import AttentionMaskInterface  # transformers takes seconds to import

    if name in AttentionMaskInterface():
        AttentionMaskInterface.register(name, partial(_mask, AttentionMaskInterface()[name]))


def _mask(stock: Callable[..., Any], /, *args: Any, **asked: Any) -> Any:
    if _now.length is not None:
        asked = {**asked, "q_length": _now.length, "kv_length": _now.length}
    return stock(*args, **asked)


@cache
def _stand_in_front_of_attention() -> None:
    """In front of the look-up and not of an entry, since each model brings its own eager attention."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    look_up = registry.get_interface
    registry.get_interface = lambda *args, **kwargs: partial(_attend, look_up(*args, **kwargs))


class _WithOwnHeads:
    """An attention layer as its kernel must see it, once it has only some of its heads."""

    def __init__(self, layer: nn.Module, groups: int, sinks: Tensor | None) -> None:
        self.layer, self.num_key_value_groups, self.sinks = layer, groups, sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def _attend(kernel: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    line = getattr(layer, _LINE, None)
    if line is None:
        return kernel(layer, *args, **kwargs)
    return attend_by_heads(kernel, layer, line, *args, **kwargs)


def attend_by_heads(
    kernel: Callable[..., Any],
    layer: nn.Module,
    line: Line,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    # With fewer key heads than ranks, each rank gets a copy of the one that its queries share.
    copies = 1
    while key.shape[1] * copies % line.size:  # math.gcd would break a graph with dynamic shapes
        copies += 1
    if copies > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    groups = query.shape[1] // key.shape[1]
    query, key, value = _by_heads(query, line), _by_heads(key, line), _by_heads(value, line)
    kwargs.pop("position_ids", None)  # of this stretch alone
    sinks = kwargs.get("s_aux")  # a logit for each head
    if sinks is not None:
        sinks = kwargs["s_aux"] = own_piece(sinks, line, 0)
    mixed = kernel(_WithOwnHeads(layer, groups, sinks), query, key, value, *args, **kwargs)[0]
    stretches = exchange(mixed.unflatten(1, (line.size, -1)).movedim(1, 0), line)
    return stretches.movedim(0, 2).flatten(2, 3).contiguous(), None


def _by_heads(states: Tensor, line: Line) -> Tensor:
    """From (rows, all heads, own stretch, width) to (rows, own heads, whole length, width)."""
    for_each_rank = states.transpose(1, 2).unflatten(2, (line.size, -1)).movedim(2, 0)
    return exchange(for_each_rank, line).movedim(0, 1).flatten(1, 2).transpose(1, 2)
