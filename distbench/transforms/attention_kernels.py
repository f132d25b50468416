"""What distbench adds to transformers' registry of attention, for kernels that are not plain torch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from distbench.runtime.packed_attention import packed_attention

_STAND_IN = "simulated_flash_attention"  # models look for the word flash


def known_names() -> list[str]:
    return ["eager", *(name for name in AttentionInterface() if "|" not in name and name != _STAND_IN)]


def use_stand_in(module: Any) -> None:
    """Lets a plan run where the kernel is not installed, or has no GPU."""
    _register_stand_in()
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "_attn_implementation"):
            part.config._attn_implementation = _STAND_IN


@cache
def _register_stand_in() -> None:
    AttentionInterface.register(_STAND_IN, _stand_in)
    AttentionMaskInterface.register(_STAND_IN, lambda *_, **__: None)


def _stand_in(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Holds and multiplies what a fused kernel does. It is for fake tensors, and its values are not right."""
    if (sinks := options.get("s_aux")) is not None:  # they are read, and get a gradient
        query = query + sinks.to(query.dtype)[:, None, None]
    rows, _, length, _ = query.shape
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if not causal or length != key.shape[2]:
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2), None
    if (bounds := options.get("cu_seq_lens_q")) is None:
        bounds = torch.arange(rows + 1, dtype=torch.int32) * length
    return packed_attention(query, key, value, bounds), None


@cache
def keep_flex_compiled() -> None:
    """Flex attention is a kernel only once it has compiled itself, which the eager arm would forbid."""
    for registry in (AttentionInterface, AttentionMaskInterface):
        registry.register("flex_attention", partial(_free_to_compile, registry()["flex_attention"]))


def _free_to_compile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with torch.compiler.set_stance("default"):
        return function(*args, **kwargs)
