"""Keeps a model's own code in fp64, and within a limit of memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

MOST_SCORES = 2**26  # of attention, at one time
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_WIDER_METHODS = {Tensor.float: Tensor.double, Tensor.cfloat: Tensor.cdouble}  # type: ignore[attr-defined]


class TooLarge(MemoryError):
    """The reference would need more than its share of memory."""


def widened(value: Any) -> Any:
    """A floating-point or complex tensor in double precision, and anything else as it is."""
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.to(torch.promote_types(value.dtype, torch.float64))
    return value


@contextmanager
def in_float64(precision: torch.dtype, most_saved_bytes: int) -> Iterator[None]:
    """Also gives up before activations pass a limit: on a CPU, the kernel would kill the process."""
    seen: set[int] = set()
    saved = 0

    def count(tensor: Tensor) -> Tensor:
        nonlocal saved
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter) and base.data_ptr() not in seen:
            seen.add(base.data_ptr())
            saved += base.nbytes
        if saved > most_saved_bytes:
            raise TooLarge
        return tensor.detach()

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with (
            _StayInFloat64(precision, most_saved_bytes) as mode,
            register_module_forward_pre_hook(lambda module, _: mode.pause(module, True)),
            register_module_forward_hook(lambda module, *_: mode.pause(module, False), always_call=True),
            torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        ):
            yield
    finally:
        torch.set_default_dtype(default)


class _StayInFloat64(TorchFunctionMode):
    """Models widen norms, softmax and the loss with .float(), which here would narrow them."""

    def __init__(self, precision: torch.dtype, most_bytes: int) -> None:
        super().__init__()
        self.precision, self.most_bytes, self._paused = precision, most_bytes, False

    def pause(self, module: nn.Module, paused: bool) -> None:
        """Leaves its own dtypes to an embedding that puts coordinates into buckets, as SmolVLM's does.

        They lie right on the borders, so fp64 would look up other positions. Its weights stay in fp64.
        """
        code = getattr(type(module).forward, "__code__", None)
        if "bucketize" in getattr(code, "co_names", ()) and "Embedding" in type(module).__name__:
            self._paused = paused
            torch.set_default_dtype(torch.float32 if paused else torch.float64)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value

        kwargs = kwargs or {}
        if self._paused or func is Tensor.view:  # the latter reinterprets bits
            return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return attention_in_chunks(*args, **kwargs)
        # Logits are the largest tensor, and without gradients nothing else counts them.
        if (
            func is F.linear
            and len(args) > 1
            and 8 * math.prod(args[0].shape[:-1]) * len(args[1]) > self.most_bytes
        ):
            raise TooLarge
        if func in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            # One seed gives other numbers in fp64, so draw as the arms do.
            own = args[0].dtype if args and isinstance(args[0], Tensor) else torch.float32
            asked = kwargs.get("dtype") or own
            dtype = self.precision if asked == torch.float64 else asked
            return widened(func(*args, **{**kwargs, "dtype": dtype}))
        func = _WIDER_METHODS.get(func, func)
        return func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})


def attention_in_chunks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attends a few queries at a time, and again in backward. No GPU has a fused kernel for fp64."""
    length = query.shape[-2]
    rows = max(1, MOST_SCORES // max(1, math.prod(query.shape[:-2]) * key.shape[-2]))
    if rows >= length:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)

    def attend(start: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        query = query[..., start : start + rows, :]
        if is_causal:
            mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(start)
        elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            mask = mask[..., start : start + rows, :]
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, **options)

    inputs = (query, key, value, attn_mask)
    return torch.cat(
        [checkpoint(attend, start, *inputs, use_reentrant=False) for start in range(0, length, rows)], -2
    )
