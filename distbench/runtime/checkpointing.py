"""Activation checkpointing of a block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

_aten = torch.ops.aten
# The products with weights and the fused attention kernels: dear to recompute for what they store.
_KEPT_WHEN_SELECTIVE = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten.convolution.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
]
_selective_contexts = partial(create_selective_checkpoint_contexts, _KEPT_WHEN_SELECTIVE)


def apply_checkpointing(block: nn.Module, mode: str) -> None:
    """Replaces forward in place, so that parameter names and FSDP's hooks stay as they are."""
    inner: Callable[..., Any] = block.forward

    def full(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, **kwargs)

    def selective(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(inner, *args, use_reentrant=False, context_fn=_selective_contexts, **kwargs)

    block.forward = {"full": full, "selective": selective}[mode]
