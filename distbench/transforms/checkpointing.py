"""Activation checkpointing of a block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.runtime.packed_attention import PACKED_ATTENTION
from distbench.transforms.transform import Site, Transform

_MOST_BUFFER_ELEMENTS = 2**16  # larger ones are masks and tables, whose copies would count as memory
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
    PACKED_ATTENTION,
]
_selective_contexts = partial(create_selective_checkpoint_contexts, _KEPT_WHEN_SELECTIVE)


def choose(config: Config, draft: Site) -> Transform | None:
    if (mode := config.checkpointing) == "none":
        return None
    if not draft.blocks:
        raise BadInput("checkpointing needs blocks, and none were found; name their class in model.wrap")

    def apply(site: Site) -> None:
        site.compiler.checkpoint_file = __file__
        for path in site.blocks:
            apply_checkpointing(site.module.get_submodule(path), mode)

    return Transform(apply, off="checkpointing=none", stage="checkpointing")


def apply_checkpointing(block: nn.Module, mode: str) -> None:
    """Replaces forward in place, so that parameter names and FSDP's hooks stay as they are."""
    inner: Callable[..., Any] = block.forward
    movable = [
        (part, name)
        for part in block.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if buffer.dtype != torch.bool and buffer.numel() <= _MOST_BUFFER_ELEMENTS
    ]

    def forward() -> Callable[..., Any]:
        # A compiled graph applies its writes to buffers once by itself.
        return _moving_once(inner, movable) if movable and not torch.compiler.is_compiling() else inner

    def full(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward(), *args, use_reentrant=False, **kwargs)

    def selective(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward(), *args, use_reentrant=False, context_fn=_selective_contexts, **kwargs)

    block.forward = {"full": full, "selective": selective}[mode]


def _moving_once(forward: Callable[..., Any], buffers: list[tuple[nn.Module, str]]) -> Callable[..., Any]:
    """Recomputes on copies of the buffers as forward found them.

    Batch norm would otherwise count each batch twice, and a router would see the bias that it has just moved.
    """
    copies = [getattr(part, name).clone() for part, name in buffers]
    ran = False

    def swap() -> None:
        for index, (part, name) in enumerate(buffers):
            present = getattr(part, name)
            setattr(part, name, copies[index])
            copies[index] = present

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal ran
        if not ran:
            ran = True
            return forward(*args, **kwargs)
        swap()
        try:
            return forward(*args, **kwargs)
        finally:
            swap()

    return run
