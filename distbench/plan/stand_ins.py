"""What a simulated step on the CPU puts in place of GPU kernels and of DDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp._flat_param import FlatParamHandle

from distbench.parallel.mesh import REPLICATE
from distbench.parallel.strategy import Strategy, Unfilled
from distbench.plan.ledger import Ledger
from distbench.runtime.fake import FakeTensor

_aten = torch.ops.aten


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    """With dropout or a learnt bias, the CPU would fall back to code that stores all scores."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if attn_mask is None and dtype != torch.float32 and query.shape[-1] == value.shape[-1]:
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    groups = query.shape[1] // key.shape[1]
    # No fused kernel of CUDA takes grouped queries in fp32, or a transposed mask such as T5's bias.
    if (groups > 1 and dtype == torch.float32) or (attn_mask is not None and attn_mask.stride(-1) != 1):
        stores_scores = _aten._scaled_dot_product_attention_math
        with torch.autocast("cpu", enabled=False):
            return stores_scores(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=groups > 1)[0]
    if groups > 1:
        key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    bias = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:-1], key.shape[-2])
    return _aten._scaled_dot_product_efficient_attention(
        query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal
    )[0]


def _fused_dropout(tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """It keeps a byte an element for backward, where the CPU keeps a whole number."""
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


@contextmanager
def gpu_kernels() -> Iterator[None]:
    with mock.patch.multiple(F, scaled_dot_product_attention=_fused_attention, dropout=_fused_dropout):
        yield


@contextmanager
def only_first_shards() -> Iterator[None]:
    """FSDP cuts each parameter for every rank and keeps one piece, which would cost time for each rank."""
    chunk = torch.chunk

    def first_chunk(tensor: Tensor, chunks: int, dim: int = 0) -> Any:
        if not isinstance(tensor, FakeTensor):
            return chunk(tensor, chunks, dim)
        return chunks * (tensor.narrow(dim, 0, -(-tensor.shape[dim] // chunks)),)

    with mock.patch.object(torch, "chunk", first_chunk):
        yield


@contextmanager
def without_writebacks() -> Iterator[None]:
    """FSDP1 looks by their addresses for weights that a model has replaced, and fake ones have none."""
    with mock.patch.object(FlatParamHandle, "_writeback_orig_params", lambda _: False):
        yield


class SimulatedDDP(Strategy):
    """Stands in for DDP, whose reducer is C++ that needs real tensors."""

    ledger: Ledger

    def apply(self, model: Unfilled) -> nn.Module:
        return BucketedGradients(super().apply(model), self.ledger)


class BucketedGradients(nn.Module):
    """Holds and sends what DDP's reducer does."""

    def __init__(self, module: nn.Module, ledger: Ledger) -> None:
        super().__init__()
        self.module, self._ledger, self._syncing = module, ledger, True
        self._buckets = {p: torch.empty_like(p) for p in module.parameters() if p.requires_grad}
        ledger.hold(self._buckets.values(), "gradients")
        for parameter in self._buckets:
            parameter.register_post_accumulate_grad_hook(self._reduce)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._syncing = False
        yield
        self._syncing = True

    def _reduce(self, parameter: Any) -> None:
        self._ledger.hold([parameter.grad], "gradients")
        if self._syncing:
            parameter.grad = self._buckets[parameter]
            self._ledger.communicate(REPLICATE, "all_reduce", parameter.nbytes, calls=0)
