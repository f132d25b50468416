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

_COLLECTIVES = {"allgather": "all_gather", "reduce_scatter": "reduce_scatter", "allreduce": "all_reduce"}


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
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            for sign, collective in _COLLECTIVES.items():
                if sign in name:
                    self.collective_bytes[collective] += max(map(_bytes, args))
        # Backward runs with gradients off, except while it recomputes a forward pass.
        elif not (self._in_backward and torch.is_grad_enabled()):
            self.flops += _flops(func, name, args, kwargs, output)
        return output


def _bytes(argument: Any) -> int:
    if isinstance(argument, list | tuple):
        return sum(map(_bytes, argument))
    return argument.nbytes if isinstance(argument, Tensor) else 0


def _flops(func: Any, name: str, args: Any, kwargs: Any, output: Any) -> int:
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
    if name in ("mv", "dot"):
        return 2 * args[0].numel()
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=output) if formula else 0
