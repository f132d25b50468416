"""Runs a model without weights on a batch, to learn whether it takes it and whether the image counts."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distbench.data.draws import Batch, Draw, text_config
from distbench.runtime.fake import FakeTensor
from distbench.runtime.nested import tensors_in
from distbench.runtime.weightless import Weightless

_aten = torch.ops.aten


class Unsuited(Exception):
    """The model runs on the batch, but not as it should."""


class _Strict(Weightless):
    """Makes two checks that need the values of token ids."""

    operators = 0

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        self.operators += 1
        if func is _aten.embedding.default and _has_values(args[1]) and args[1].max() >= len(args[0]):
            raise Unsuited(f"it looks up row {int(args[1].max())} of an embedding that has {len(args[0])}")
        if func is _aten.masked_scatter.default and _has_values(args[1]):
            places = int(args[1].sum()) * (args[0].numel() // args[1].numel())
            if places != args[2].numel():
                raise Unsuited("the image gives another number of features than the row has places for")
        return super().run(func, args, kwargs, inputs)


def _has_values(tensor: Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.numel() > 0


class Rehearsal:
    """A copy of a model, with fake weights that take no gradient."""

    def __init__(self, module: nn.Module, trains: bool) -> None:
        self._mode, self.name = _Strict(), type(module).__name__
        stand_ins: dict[int, Any] = {id(buffer): buffer.to("cpu", copy=True) for buffer in module.buffers()}
        with self._mode.fake:
            for weight in module.parameters():
                stand_ins[id(weight)] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), False)
        self._module: Any = copy.deepcopy(module, stand_ins).train(trains)

    @property
    def operators(self) -> int:
        """How many have run so far."""
        return self._mode.operators

    def image_tokens(self, make: Callable[[Draw], Batch], length: int) -> int:
        """How many positions of the text one image fills."""
        owners = (part for part in self._module.modules() if hasattr(part, "get_image_features"))
        if (owner := next(owners, None)) is None:
            return 0
        with self._batch(make, 1, length) as batch:
            if "pixel_values" not in batch:
                batch["pixel_values"] = next(each for each in batch.values() if each.is_floating_point())
            # Where a model hands the call on to its base model, only that one names the arguments.
            names = {name for each in (owner, *owners) for name in _arguments(each.get_image_features)}
            found = owner.get_image_features(**{name: batch[name] for name in names & batch.keys()})
            if isinstance(found, Mapping):
                found = found.get("pooler_output", found.get("last_hidden_state"))
            features = sum(each.numel() for each in tensors_in(found))
        return features // text_config(self._module.config).hidden_size

    def check(self, make: Callable[[Draw], Batch], rows: int, length: int) -> None:
        """Raises Unsuited, or whatever the model raises, unless it has a loss that the image bears on."""
        with self._batch(make, rows, length) as batch, torch.enable_grad():
            pixels = [
                value for name, value in batch.items() if value.is_floating_point() and name != "labels"
            ]
            for each in pixels:
                each.requires_grad_()
            loss = getattr(self._module(**batch), "loss", None)
        if not isinstance(loss, Tensor):
            raise Unsuited("it returns no loss")
        if pixels and not loss.requires_grad:
            raise Unsuited("no gradient leads from its loss to the image")

    @contextmanager
    def _batch(self, make: Callable[[Draw], Batch], rows: int, length: int) -> Iterator[Batch]:
        def tokens(count: int) -> Tensor:
            return torch.arange(rows * count).view(rows, count) % 2 + 4

        with torch.random.fork_rng([]), self._mode:
            yield make(Draw(self._module.config, rows, length, torch.Generator(), tokens, 0))


def _arguments(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
