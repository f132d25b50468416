"""Finds a model's linear layers, and its routers and stacked experts, by structure."""

import inspect
from collections.abc import Sequence

from torch import nn


def linear_layers(module: nn.Module) -> list[str]:
    """The paths of those that are called. MultiheadAttention only reads the weight of its out_proj."""
    uncalled = {part.out_proj for part in module.modules() if isinstance(part, nn.MultiheadAttention)}
    return [
        path
        for path, part in module.named_modules()
        # GPT-2's Conv1D is a linear layer with a transposed weight.
        if path and (isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D") and part not in uncalled
    ]


def layers_of_blocks(module: nn.Module, blocks: list[str]) -> list[str]:
    """The linear layers in the blocks, or in all of a model without any, apart from its routers."""
    inside, left_out = tuple(f"{path}." for path in blocks) or "", routers(module)
    return [path for path in linear_layers(module) if f"{path}.".startswith(inside) and path not in left_out]


def stacked_experts(module: nn.Module) -> list[str]:
    """The names of the parameters that hold one matrix for each expert."""
    return [name for name, p in module.named_parameters() if is_stack(name, p.shape)]


def is_stack(name: str, shape: Sequence[int]) -> bool:
    return len(shape) == 3 and "expert" in name.lower()


def routed_experts(module: nn.Module) -> list[str]:
    """The paths of the modules that take tokens, each one's experts and their weights, as in transformers."""
    return [
        path
        for path, part in module.named_modules()
        if isinstance(getattr(part, "num_experts", None), int)
        and "expert" in path.lower()
        and next(part.parameters(recurse=False), None) is not None
        and len(inspect.signature(part.forward).parameters) == 3
    ]


def routers(module: nn.Module) -> set[str]:
    """The paths of the linear layers that stand beside a set of experts, and give one score for each."""
    sets = {(name.rpartition(".")[0], len(module.get_parameter(name))) for name in stacked_experts(module)}
    sets |= {
        (path, len(part))
        for path, part in module.named_modules()
        if isinstance(part, nn.ModuleList | nn.ModuleDict) and "expert" in path.rpartition(".")[2].lower()
    }
    found = set()
    for experts, count in sets:
        owner = experts.rpartition(".")[0]
        for path, part in module.get_submodule(owner).named_modules(prefix=owner):
            beside = "expert" not in path.removeprefix(owner).lower()
            if beside and isinstance(part, nn.Linear) and part.out_features == count:
                found.add(path)
    return found
