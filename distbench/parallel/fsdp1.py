"""parallel=fsdp1: torch's `FullyShardedDataParallel`, which wraps each unit in a module of its own."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from distbench.parallel.strategy import Strategy, Unfilled


class FSDP1(Strategy):
    grad_scaler = ShardedGradScaler

    def apply(self, model: Unfilled) -> nn.Module:
        root = model.module
        for path in model.units:
            model.fill(path)
            part = root.get_submodule(path)
            parents = [(p, name) for p in root.modules() for name, own in p._modules.items() if own is part]
            wrapped = self._wrap(part, model.dtype)
            for parent, name in parents:
                setattr(parent, name, wrapped)
        model.fill("")
        return self._wrap(root, model.dtype)

    def _wrap(self, part: nn.Module, dtype: torch.dtype) -> nn.Module:
        """A flat parameter has one dtype and one gradient, so frozen weights get a wrapper of their own."""
        wrapped = [inner for inner in part.modules() if isinstance(inner, FullyShardedDataParallel)]
        taken = {parameter for inner in wrapped for parameter in inner.parameters()}
        own = [parameter for parameter in part.parameters() if parameter not in taken]
        trained = {parameter for parameter in own if parameter.requires_grad}
        if 0 < len(trained) < len(own):
            with _taken_out(part, trained):
                part = self._flatten(part, dtype)
        return self._flatten(part, dtype)

    def _flatten(self, part: nn.Module, dtype: torch.dtype) -> nn.Module:
        mixed = fsdp.MixedPrecision(dtype, torch.float32, cast_root_forward_inputs=False)
        reshards = self.settings.reshard_after_forward
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is deprecated, and that one rank means no shards
            return FullyShardedDataParallel(
                part,
                sharding_strategy=ShardingStrategy.FULL_SHARD if reshards else ShardingStrategy.SHARD_GRAD_OP,
                cpu_offload=fsdp.CPUOffload(self.settings.cpu_offload),
                mixed_precision=None if dtype == torch.float32 else mixed,
                device_id=self.ranks.device,
                use_orig_params=True,  # torch.compile needs it
            )

    def modules(self, model: nn.Module) -> dict[str, nn.Module]:
        return {_plain(path): part for path, part in model.named_modules()}  # each replaces its wrapper

    def parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        return {_plain(name): parameter for name, parameter in model.named_parameters()}

    def units(self, model: nn.Module) -> dict[str, nn.Module]:
        parts = model.named_modules()
        return {_plain(path): part for path, part in parts if isinstance(part, FullyShardedDataParallel)}

    def label(self, model: nn.Module) -> tuple[str, list[int] | None]:
        wrapped = isinstance(model, FullyShardedDataParallel)
        return ("fsdp1", [model.world_size]) if wrapped else ("none", None)  # type: ignore[list-item]


@contextmanager
def _taken_out(part: nn.Module, parameters: set[nn.Parameter]) -> Iterator[None]:
    """Hides them from one wrapper. Those in its `ignored_states` would be ignored by all around it too."""
    places = [
        (owner, name, parameter)
        for owner in part.modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
        if parameter in parameters
    ]
    for owner, name, _ in places:
        setattr(owner, name, None)
    yield
    for owner, name, parameter in places:
        setattr(owner, name, parameter)


def _plain(path: str) -> str:
    return re.sub(r"(^|\.)_fsdp_wrapped_module\b", "", path).lstrip(".")


STRATEGY = FSDP1
