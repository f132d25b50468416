"""A copy of a live model without weights, wrappers or hooks, however it was sharded or compiled.

Probes and counts run on it, so that they cannot harm the model. FSDP1's flat parameters are read here alone.
"""

import copy
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

# The attribute that holds the model, by the name of its wrapper's class.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
_PATCHES = re.compile(
    r"^(forward|generate|save_pretrained|_orig_mod|_compiled_call_impl|_flat_param)$|hooks_installed|_distbench"
)


def inner_of(part: nn.Module) -> nn.Module | None:
    names = (_WRAPPERS[kind.__name__] for kind in type(part).__mro__ if kind.__name__ in _WRAPPERS)
    return next((getattr(part, name) for name in names), None)


def unwrapped(part: nn.Module) -> nn.Module:
    while (inner := inner_of(part)) is not None:
        part = inner
    return part


def stock_class(part: nn.Module) -> type:
    return next(kind for kind in type(part).__mro__ if not issubclass(kind, FSDPModule))


def weightless_copy(model: nn.Module) -> Any:
    """Its parameters are on the meta device, with their whole shapes. Its buffers are copies on the CPU."""
    twins: dict[nn.Module, Any] = {}
    weights: dict[int, nn.Parameter] = {}

    def stand_in(weight: Any) -> nn.Parameter:
        if id(weight) not in weights:
            weights[id(weight)] = _on_meta(getattr(weight, "ds_shape", weight.shape), weight)
        return weights[id(weight)]

    def copy_of(part: Any) -> Any:
        if (part := unwrapped(part)) not in twins:
            twin: Any = object.__new__(stock_class(part))
            twins[part] = twin
            nn.Module.__init__(twin)
            twin.training = part.training
            twin._modules.update(
                {name: each if each is None else copy_of(each) for name, each in part._modules.items()}
            )
            own = {name: each for name, each in part._parameters.items() if name != "_flat_param"}
            twin._parameters.update(
                {name: each if each is None else stand_in(each) for name, each in own.items()}
            )
            twin._buffers.update({name: _plain(each, twins, {}) for name, each in part._buffers.items()})
        return twins[part]

    root, configs = copy_of(model), dict[int, Any]()
    for unit in model.modules():
        if isinstance(unit, FullyShardedDataParallel) and unit._handle:
            _unflatten(unit._handle.flat_param, twins)
    for part, twin in twins.items():
        for name, value in vars(part).items():
            if name not in vars(twin) and name not in twin._parameters and not _PATCHES.search(name):
                vars(twin)[name] = _plain(value, twins, configs)
    return root


def _on_meta(shape: Any, like: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=like.dtype, device="meta"), like.requires_grad)


def _unflatten(flat: Any, twins: dict[nn.Module, Any]) -> None:
    for index, (place, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
        like = flat._params[index] if flat._params else flat
        twins[unwrapped(place.module)]._parameters[place.param_name] = _on_meta(shape, like)
    for tie in flat._shared_param_infos:
        first = twins[unwrapped(tie.prim_module)]._parameters[tie.prim_param_name]
        twins[unwrapped(tie.module)]._parameters[tie.param_name] = first


def _plain(value: Any, twins: dict[nn.Module, Any], configs: dict[int, Any]) -> Any:
    """No deep copy, since an attribute may lead to another model, or to a whole trainer."""
    if isinstance(value, Tensor):
        if value.is_meta or type(value) is not Tensor:
            return torch.zeros(value.shape, dtype=value.dtype, device="cpu")
        return value.detach().to("cpu", copy=True)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module) and value.__self__ in twins:
        return MethodType(value.__func__, twins[value.__self__])
    if isinstance(value, nn.Module):
        return twins.get(value, value)
    if hasattr(type(value), "to_diff_dict"):  # a config of transformers, which its modules share
        return copy.deepcopy(value, configs)
    return copy.copy(value) if type(value) in (list, dict, set) else value


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """The user's next random numbers are those that would have come without the body."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
