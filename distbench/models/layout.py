"""Applies a wrap policy: which modules become FSDP units, and which are the blocks to compile."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from distbench.config.schema import WRAP_POLICIES, ModelConfig
from distbench.errors import BadInput, unknown
from distbench.models.weights import names_of_parameters

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_LAYER_NUMBER = re.compile(r"(idx|index|_id|layer_num|layer_number)$")


@dataclass(frozen=True)
class Pattern:
    """How each list of blocks repeats itself."""

    depth: int
    lead: int  # blocks before the repetition starts, such as the dense ones of a mixture
    period: int

    @property
    def span(self) -> int:
        """How many of the first blocks hold one of each kind."""
        return self.lead + self.period


@dataclass(frozen=True)
class Layout:
    units: list[str]  # paths, children before parents, without the root
    blocks: list[str]  # paths, none inside another
    notes: list[str]
    pattern: Pattern | None  # if all lists are as long

    @property
    def has_units_in_blocks(self) -> bool:
        inside = tuple(f"{block}." for block in self.blocks)
        return any(unit.startswith(inside) for unit in self.units)


def find_layout(module: nn.Module, model: ModelConfig) -> Layout:
    notes = []
    if isinstance(model.wrap, str) and model.wrap in WRAP_POLICIES:
        blocks = repeated_blocks(module)
        if model.wrap == "size":
            chosen = _by_size(module, model.wrap_min_parameters)
        else:
            chosen = blocks if model.wrap == "auto" else []
        if model.wrap == "auto" and not blocks:
            notes.append("model.wrap=auto found no list of blocks, so the model is one unit")
    else:
        chosen = _by_class(module, [model.wrap] if isinstance(model.wrap, str) else model.wrap)
        blocks = _outermost(chosen)
    ties = _ties_leaving(module, chosen)
    for name, other in {type(module.get_submodule(path)).__name__: ties[path] for path in ties}.items():
        notes.append(f"{name} is no unit of its own, since it shares {other}, and tied weights need one unit")
    return with_units(
        module, Layout([], blocks, notes, _find_pattern(module, blocks)), set(chosen) - set(ties)
    )


def is_encoder_decoder(module: nn.Module) -> bool:
    return bool(getattr(module.config, "is_encoder_decoder", False))


def encoder_paths(module: Any) -> list[str]:
    """Finds the encoder, which `generate` calls by itself and not through the model's forward."""
    encoder = module.get_encoder() if is_encoder_decoder(module) else None
    return [path for path, part in module.named_modules() if part is encoder]


def _find_pattern(module: nn.Module, blocks: list[str]) -> Pattern | None:
    """Finds the lead and the period that are shortest together."""
    paths = Counter(path.rpartition(".")[0] for path in blocks)
    if len(set(paths.values())) != 1:
        return None
    [depth], stacks = set(paths.values()), [module.get_submodule(path) for path in paths]
    if not all(isinstance(stack, nn.ModuleList) and len(stack) == depth for stack in stacks):
        return None
    configs = (getattr(part, "config", None) for part in module.modules())
    lists = {tuple(getattr(config, "layer_types", None) or ()) for config in configs}
    kinds = [
        ([_kind_of(stack[index]) for stack in stacks], [types[index : index + 1] for types in lists])  # type: ignore[index]
        for index in range(depth)
    ]
    for span in range(1, depth + 1):
        for period in range(1, span + 1):
            if kinds[span:] == kinds[span - period : depth - period]:
                return Pattern(depth, span - period, period)
    return None


def _kind_of(block: nn.Module) -> int:
    """Equal for blocks that do the same work: they have the same parts, shapes and switches."""
    parts = [
        (type(part), *(item for item in vars(part).items() if _is_switch(*item))) for part in block.modules()
    ]
    return hash((*parts, *((p.shape, p.requires_grad) for p in block.parameters())))


def _is_switch(name: str, value: object) -> bool:
    return isinstance(value, int | str | None) and not _LAYER_NUMBER.search(name)


def with_units(module: nn.Module, layout: Layout, more: Iterable[str]) -> Layout:
    position = {path: index for index, (path, _) in enumerate(_children_first(module))}
    return replace(layout, units=sorted({*layout.units, *more}, key=position.__getitem__))


def keep_first_layers(module: nn.Module, layout: Layout, depth: int) -> Layout:
    """Shortens each list of layers that holds blocks, and returns the layout of what is left."""
    for path, part in list(module.named_modules()):
        holds_blocks = any(block.startswith(f"{path}.") for block in layout.blocks)
        if not (isinstance(part, nn.ModuleList | nn.Sequential) and holds_blocks):
            continue
        # Unlike members are stages that need each other, unless they repeat, as a hybrid's layers do.
        repeats = (pattern := layout.pattern) and pattern.span <= min(depth, len(part) // 2)
        if len({*map(type, part)}) == 1 or (repeats and f"{path}.0" in layout.blocks):
            del part[depth:]
    present = dict(module.named_modules())
    units, blocks = ([path for path in paths if path in present] for paths in (layout.units, layout.blocks))
    return replace(layout, units=units, blocks=blocks)


def untied(module: nn.Module, paths: Iterable[str | None]) -> list[str]:
    """Those of `paths` that can be units, since they share no parameter with another module."""
    present = [path for path in paths if path]
    return [path for path in present if path not in _ties_leaving(module, present)]


def repeated_blocks(module: nn.Module) -> list[str]:
    """The members of the outermost lists of layers, which needs no help from the model's author."""
    members = {
        path: part
        for path, part in module.named_modules()
        if path
        and _can_be_unit(part)
        and isinstance(module.get_submodule(path.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
    }
    composite = [path for path, part in members.items() if any(part.children())]
    declared = getattr(module, "_no_split_modules", None) or ()
    preferred = [path for path in composite if type(members[path]).__name__ in declared]
    return _outermost(preferred or composite or members)


def _can_be_unit(part: nn.Module) -> bool:
    """A unit gathers its parameters when it is called, so it needs both parameters and a forward."""
    return (
        not isinstance(part, _CONTAINERS)
        and type(part).forward is not nn.Module.forward
        and next(part.parameters(), None) is not None
    )


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in paths:  # parents come first
        if not kept or not path.startswith(f"{kept[-1]}."):
            kept.append(path)
    return kept


def _children_first(module: nn.Module) -> list[tuple[str, nn.Module]]:
    ordered: list[tuple[str, nn.Module]] = []
    open_parents: list[tuple[str, nn.Module]] = []
    for path, part in list(module.named_modules())[1:]:
        while open_parents and not path.startswith(f"{open_parents[-1][0]}."):
            ordered.append(open_parents.pop())
        open_parents.append((path, part))
    return ordered + open_parents[::-1]


def _by_class(module: nn.Module, names: list[str]) -> list[str]:
    candidates = {path: part for path, part in module.named_modules() if path and _can_be_unit(part)}
    matched: set[str] = set()
    for name in names:
        paths = {path for path, part in candidates.items() if _has_name(type(part), name)}
        if not paths:
            classes = {type(part).__name__ for part in candidates.values()}
            raise unknown("class in model.wrap", name, [*classes, *WRAP_POLICIES])
        matched |= paths
    return [path for path in candidates if path in matched]


def _has_name(cls: type, name: str) -> bool:
    """Also true for a path through a package that re-exports the class, such as torch.nn.Linear."""
    package, _, short = name.rpartition(".")
    return cls.__name__ == short and f"{cls.__module__}.".startswith(f"{package}." if package else "")


def _by_size(module: nn.Module, least: int) -> list[str]:
    """Each module that holds `least` parameters that no unit inside it has taken."""
    parts = _children_first(module)
    tied = _ties_leaving(module, [path for path, _ in parts])
    taken: set[nn.Parameter] = set()
    chosen = []
    for path, part in parts:
        free = set(part.parameters()) - taken
        # MultiheadAttention reads the weight of its out_proj without calling it.
        called = not isinstance(module.get_submodule(path.rpartition(".")[0]), nn.MultiheadAttention)
        if _can_be_unit(part) and called and path not in tied and sum(p.numel() for p in free) >= least:
            chosen.append(path)
            taken |= free
    if not chosen:
        total = sum(parameter.numel() for parameter in module.parameters())
        raise BadInput(
            f"model.wrap=size matches nothing: no part of this model of {total:,} parameters has {least:,}; "
            "lower model.wrap_min_parameters"
        )
    return chosen


def _ties_leaving(module: nn.Module, paths: list[str]) -> dict[str, str]:
    """For each of `paths` that shares a parameter with a module outside it, that parameter's other name."""
    tied = {parameter: names for parameter, names in names_of_parameters(module).items() if len(names) > 1}
    # One block that stands in a list several times is tied to itself, which FSDP allows.
    prefixes: dict[nn.Module, list[str]] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        prefixes.setdefault(part, []).append(f"{path}.")
    leaving = {}
    for path in paths:
        part = module.get_submodule(path)
        for name in (name for parameter in part.parameters() for name in tied.get(parameter, ())):
            if not name.startswith(tuple(prefixes[part])):
                leaving[path] = name
    return leaving
