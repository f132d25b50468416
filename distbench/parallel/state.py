"""What a model keeps outside its trained parameters: buffers, plain tensors and counters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from distbench.parallel.strategy import local, reshard

_MOST_FROZEN_ELEMENTS = 2**16  # a router's bias may be a frozen parameter; a frozen matrix is a weight


@dataclass(frozen=True)
class State:
    values: dict[str, Any]  # the very objects, by their paths in the unwrapped model
    contents: dict[str, Tensor]  # copies of those that are tensors
    frozen: list[tuple[Tensor, Tensor]]  # small frozen parameters, and their copies


def save_state(model: nn.Module) -> State:
    reshard(model)
    values = {name: value for name, _, _, value in _entries(model)}
    contents = {name: value.clone() for name, value in values.items() if isinstance(value, Tensor)}
    frozen = [p for p in model.parameters() if not p.requires_grad and p.numel() <= _MOST_FROZEN_ELEMENTS]
    return State(values, contents, [(local(p), local(p).clone()) for p in frozen])


def restore_state(model: nn.Module, state: State) -> None:
    """Puts the same objects back, so that no compiled graph's guard fails."""
    reshard(model)
    for name, part, key, value in _entries(model):
        if name in state.values and value is not state.values[name]:
            setattr(part, key, state.values[name])
    for tensor, content in (*((state.values[name], c) for name, c in state.contents.items()), *state.frozen):
        if not _same(tensor, content):  # an expanded buffer cannot be written to, and never moves
            tensor.copy_(content)


def moved_state(model: nn.Module, since: State) -> dict[str, Any]:
    """Copies of the values that have changed, by path, for another instance of the model to take."""

    def moved(name: str, value: Any) -> bool:
        if name in since.values:
            return not _same(value, since.contents.get(name, since.values[name]))
        # A new flag marks a set-up that the other instance has not had, as for transformers' output hooks.
        return not isinstance(value, bool)

    return {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, _, _, value in _entries(model)
        if moved(name, value)
    }


def state_tensors(model: nn.Module, since: State) -> Iterator[tuple[str, Tensor, bool]]:
    """(path, tensor, whether it has moved). What only a pass creates is a cache or a log, and is left out."""
    for name, _, _, value in _entries(model):
        if isinstance(value, Tensor) and name in since.contents:
            yield name, value, not _same(value, since.contents[name])


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first.to_dense(), second.to_dense())
    return type(first) is type(second) and first == second


def _entries(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """(path, owner, attribute, value) of each piece of state."""
    root = model.module if isinstance(model, DistributedDataParallel) else model
    for path, part in root.named_modules():
        if isinstance(part, FullyShardedDataParallel):
            continue
        prefix = f"{path}.".replace("_fsdp_wrapped_module.", "").lstrip(".")
        for key, value in [*part._buffers.items(), *vars(part).items()]:
            is_data = type(value) is Tensor and not value.requires_grad and not value.is_meta
            if isinstance(key, str) and (is_data or value is None or type(value) in (bool, int, float)):
                yield prefix + key, part, key, value
