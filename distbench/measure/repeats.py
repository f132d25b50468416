"""Finds the products that every tensor rank works out alike, such as those of a layer that stays whole.

The model needs them once, so only the first tensor rank counts them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from distbench.models.cuts import cut_by, own_cuts
from distbench.parallel.mesh import TENSOR
from distbench.parallel.tensor import hidden_input, keeps_own_tokens, splits_sequence
from distbench.runtime.nested import tensors_in


class Repeats:
    """Follows which tensors differ between the tensor ranks: all that comes of a cut or of own tokens."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._differing = model, WeakSet[Any]()  # storages

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self._model.modules():
                if own_cuts(part) or splits_sequence(part):
                    stack.enter_context(part.register_forward_pre_hook(self._enter, with_kwargs=True))
                if keeps_own_tokens(part):
                    stack.enter_context(part.register_forward_hook(self._leave))
            yield

    def _enter(self, part: nn.Module, args: Any, kwargs: Any) -> None:
        self._mark([part._parameters[name] for name in cut_by(TENSOR, own_cuts(part))], True)
        if splits_sequence(part):
            self._mark(hidden_input(args, kwargs), True)

    def _leave(self, _: nn.Module, _inputs: Any, output: Any) -> None:
        self._mark(next(tensors_in(output)), True)

    def see(self, inputs: Any, output: Any) -> bool:
        """Whether all tensor ranks run this operator on the same values."""
        differs = any(storage in self._differing for storage in _storages(inputs))
        if differs:
            self._mark(output, True)
        return not differs

    def see_collective(self, collective: str, line: str, args: Any) -> None:
        """Its result is its first argument."""
        if line == TENSOR:
            self._mark(args[0], collective == "reduce_scatter")
        else:
            self.see(args, args[0])

    def _mark(self, values: Any, differ: bool) -> None:
        for storage in _storages(values):
            (self._differing.add if differ else self._differing.discard)(storage)


def _storages(values: Any) -> Iterator[Any]:
    plain = (each for each in tensors_in(values) if not hasattr(each, "__tensor_flatten__"))
    return (each.untyped_storage() for each in plain if each.layout == torch.strided)
