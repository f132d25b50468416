"""Counts the matrix-product FLOPs and the communicated bytes of whatever runs, op by op."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

COLLECTIVES = {"allgather": "all_gather", "reduce_scatter": "reduce_scatter", "allreduce": "all_reduce"}


class OpCounter(TorchDispatchMode):
    """Unlike torch's FlopCounterMode, it sees CPU attention and grouped experts, and skips recomputation."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.collective_bytes: Counter[str] = Counter()
        self._in_backward = False

    @contextmanager
    def watch(self, part: str) -> Iterator[None]:
        """Counts one part of a step."""
        self._in_backward = part == "backward"
        with nullcontext() if part == "optimizer" else self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if collective := collective_of(func):
            self.collective_bytes[collective] += max(map(tensor_bytes, args))
        # Backward runs with gradients off, except while it recomputes a forward pass.
        elif not (self._in_backward and torch.is_grad_enabled()):
            self.flops += op_flops(func, args, kwargs, output)
        return output


def collective_of(func: Any) -> str | None:
    if func.namespace not in ("c10d", "distbench"):
        return None
    return next((name for sign, name in COLLECTIVES.items() if sign in func.__name__), None)


def tensor_bytes(argument: Any) -> int:
    if isinstance(argument, list | tuple):
        return sum(map(tensor_bytes, argument))
    return argument.nbytes if isinstance(argument, Tensor) else 0


def op_flops(func: Any, args: Any, kwargs: Any, output: Any) -> int:
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key, value = args[backward : backward + 3]
        forward = 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        # The kernels' backward also redoes the scores, which is recomputation.
        return 2 * forward if backward else forward
    if "grouped_mm" in name:
        # Each row meets one expert. In backward the rows are the inner dimension instead.
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1]
    if name in ("mm", "addmm_"):  # torch's formulas know neither `out` nor the in-place form
        left, right = args[:2] if name == "mm" else args[1:3]
        return 2 * left.numel() * right.shape[-1]
    if name in ("mv", "dot"):
        return 2 * args[0].numel()
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=output) if formula else 0
