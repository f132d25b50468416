"""Balanced routing: what a plan, which has no values, takes a router to choose."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from distbench.errors import BadInput
from distbench.runtime.fake import FakeTensor
from distbench.runtime.operators import named_arguments

_aten = torch.ops.aten
CHOICES = (_aten.topk.default, _aten.argmax.default, _aten.max.dim, _aten.sort.default, _aten.sort.stable)
MOST_ONE_HOT_ELEMENTS = 2**28  # each takes a byte


def balanced_choice(func: Any, args: Any, kwargs: Any, indices: Tensor) -> Tensor:
    """Deals the tokens to the experts in turn. `indices` has the shape of the choice."""
    scores = args[0]
    dim = named_arguments(func, args, kwargs).get("dim", None if func == _aten.argmax.default else -1)
    if dim is None or not indices.numel() or not scores.dim():
        return torch.zeros(indices.shape, dtype=torch.long)
    experts = scores.shape[dim]
    if indices.dim() < scores.dim():
        return torch.arange(indices.numel()).view(indices.shape) % experts
    *tokens, top_k = shape = indices.movedim(dim, -1).shape
    # Whoever sorts all experts goes on to take the first few, so those must move on from token to token.
    first = torch.arange(math.prod(tokens)) * (top_k if top_k < experts else 1)
    return ((first[:, None] + torch.arange(top_k)) % experts).view(shape).movedim(-1, dim).contiguous()


class OneHots:
    """Keeps the values of fake one-hot tensors, from which a loop over experts reads each one's tokens."""

    def __init__(self) -> None:
        self._values: WeakKeyDictionary[Any, Tensor | None] = WeakKeyDictionary()  # by storage

    def see(self, func: Any, args: Any) -> None:
        """Follows `F.one_hot`, which scatters ones into zeros."""
        if func is not _aten.scatter_.value or not isinstance(args[0], FakeTensor):
            return
        if args[0].dtype != torch.long or args[3] != 1:
            return
        target, dim, index = args[:3]
        known = not isinstance(index, FakeTensor) and target.numel() <= MOST_ONE_HOT_ELEMENTS
        self._values[target.untyped_storage()] = (
            torch.zeros(target.shape, dtype=torch.bool).scatter_(dim, index, True) if known else None
        )

    def answer(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The real result of a sum or a search over one of them, and None for anything else."""
        if func not in (_aten.sum.dim_IntList, _aten.nonzero.default):
            return None
        view = args[0]
        if view.untyped_storage() not in self._values:
            return None
        if (values := self._values[view.untyped_storage()]) is None:
            raise BadInput(
                "a loop over experts cannot be planned for so many tokens; lower batch_size or seq_len, "
                "or use model.config.experts_implementation=grouped_mm"
            )
        values = values.as_strided(view.shape, view.stride(), view.storage_offset())
        if func == _aten.nonzero.default:
            return values.nonzero()
        named = named_arguments(func, args, kwargs)
        # torch would first widen all the values to 8 bytes.
        sums = values.numpy().sum(tuple(named["dim"] or ()) or None, keepdims=named.get("keepdim", False))
        return torch.from_numpy(np.asarray(sums))
