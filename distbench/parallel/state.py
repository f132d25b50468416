"""What a model keeps outside its trained parameters: buffers, plain tensors and counters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distbench.parallel.strategy import Strategy, local

_MOST_FROZEN_ELEMENTS = 2**16  # a router's bias may be a frozen parameter; a frozen matrix is a weight


class State:
    """A model's state as it is now, by paths in the unwrapped model. A plain model needs no strategy."""

    def __init__(self, model: nn.Module, strategy: Strategy | None = None) -> None:
        self._model, self._strategy = model, strategy
        self._reshard()
        self._values = {name: value for name, _, _, value in self._entries()}  # the very objects
        self._contents = {name: v.clone() for name, v in self._values.items() if isinstance(v, Tensor)}
        frozen = [p for p in model.parameters() if not p.requires_grad and p.numel() <= _MOST_FROZEN_ELEMENTS]
        self._frozen = [(local(p), local(p).clone()) for p in frozen]

    def restore(self) -> None:
        """Puts the same objects back, so that no compiled graph's guard fails."""
        self._reshard()
        for name, part, key, value in self._entries():
            if name in self._values and value is not self._values[name]:
                setattr(part, key, self._values[name])
        for tensor, content in (*((self._values[n], c) for n, c in self._contents.items()), *self._frozen):
            if not _same(tensor, content):  # an expanded buffer cannot be written to, and never moves
                tensor.copy_(content)

    def moved(self) -> dict[str, Any]:
        """Copies the values that have changed since, by path, for another instance of the model to take."""
        return {
            name: value.clone() if isinstance(value, Tensor) else value
            for name, _, _, value in self._entries()
            if self._has_moved(name, value)
        }

    def tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        """Yields (path, tensor, whether it has moved). What only a pass creates is a cache, and left out."""
        for name, _, _, value in self._entries():
            if isinstance(value, Tensor) and name in self._contents:
                yield name, value, self._has_moved(name, value)

    def _has_moved(self, name: str, value: Any) -> bool:
        if name in self._values:
            return not _same(value, self._contents.get(name, self._values[name]))
        # A new flag marks a set-up that the other instance has not had, as for transformers' output hooks.
        return not isinstance(value, bool)

    def _reshard(self) -> None:
        if self._strategy:
            self._strategy.reshard(self._model)

    def _entries(self) -> Iterator[tuple[str, nn.Module, str, Any]]:
        """Yields (path, owner, attribute, value) of each piece of state."""
        modules = self._strategy.modules(self._model) if self._strategy else dict(self._model.named_modules())
        for path, part in modules.items():
            for key, value in [*part._buffers.items(), *vars(part).items()]:
                is_data = type(value) is Tensor and not value.requires_grad and not value.is_meta
                if isinstance(key, str) and (is_data or value is None or type(value) in (bool, int, float)):
                    yield f"{path}.{key}".lstrip("."), part, key, value


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first.to_dense(), second.to_dense())
    return type(first) is type(second) and first == second
