"""Refuses a degree that does not divide what it shares out, and a model that has no plan for its axis."""

from typing import Any

from torch import nn

from distbench.config.degrees import check_divides, ranks_for
from distbench.config.schema import TEXT_KINDS, Config
from distbench.data.draws import text_config
from distbench.errors import BadInput
from distbench.models.linears import routed_experts
from distbench.models.names import without_numbers
from distbench.parallel.expert import planned_experts
from distbench.parallel.mesh import CONTEXT, EXPERT, REPLICATE, TENSOR, Mesh
from distbench.parallel.tensor_plan import (
    COLUMNS,
    DIVIDED,
    EXPERTS,
    ROWS,
    cut_dims,
    match_plan,
    resolve_plan,
    stated_plan,
    target_of,
)
from distbench.runtime.precision import Precision

_GROUPED_ROW_BYTES = 16  # torch's grouped product takes only multiples of that


def check_degrees(
    config: Config, kind: str | None, module: nn.Module, mesh: Mesh, precision: Precision
) -> None:
    """`module` is as its library builds it, with no adapters yet."""
    parallel, counts = config.parallel, dict[str, dict[str, int]]()
    if precision.scales_loss and config.trains and (apart := {TENSOR, EXPERT} & parallel.degrees.keys()):
        raise BadInput(
            f"parallel.{min(apart)} cannot train with precision={precision.name}, which is fp16 here"
        )
    if parallel.tensor > 1:
        counts[TENSOR] = _tensor_counts(config, module, precision)
        if shares_tokens(config) and kind in TEXT_KINDS:
            counts[TENSOR] |= {f"the length of {length}": length for length in config.lengths}
    if parallel.context > 1:
        counts[CONTEXT] = _context_counts(config, module)
    if parallel.expert > 1:
        counts[EXPERT] = _expert_counts(config, module)
    for axis, own in counts.items():
        ranks = ranks_for(axis, parallel, mesh.ranks.world_size, mesh.size(REPLICATE))
        check_divides(axis, parallel.degrees[axis], own | ranks)


def shares_tokens(config: Config) -> bool:
    """A pass of generation has one token."""
    return config.parallel.tensor > 1 and config.parallel.sequence and not config.generates


def _heads(module: nn.Module, *keys: str) -> dict[str, int]:
    names = {"num_attention_heads": "attention heads", "num_key_value_heads": "key and value heads"}
    settings = text_config(getattr(module, "config", None))
    found = {names[key]: getattr(settings, key, None) for key in keys}
    return {f"the {count} {what}": count for what, count in found.items() if isinstance(count, int)}


def _tensor_counts(config: Config, module: nn.Module, precision: Precision) -> dict[str, int]:
    if not (stated := stated_plan(module, config.model.tensor_plan)):
        raise BadInput(
            f"parallel.tensor needs a plan, and {config.model.label} has none; give it one in "
            "model.tensor_plan (see docs/parallelism.md)"
        )
    for pattern, paths in match_plan(module, config.model.tensor_plan).items():
        if not paths:
            linear = (
                path for path, part in module.named_modules() if getattr(part, "weight", None) is not None
            )
            raise BadInput(
                f"model.tensor_plan: {pattern!r} matches nothing. A pattern is a whole path, in which * "
                f"stands for one part, as in: {', '.join(without_numbers(linear)[:40])}"
            )
    plan, counts = resolve_plan(module, stated), dict[str, int]()
    for path, style in plan.items():
        target, [name] = target_of(module, path), without_numbers([path])
        attends = "attention" in type(module.get_submodule(path.rpartition(".")[0])).__name__.lower()
        if attends and style.way == COLUMNS and not style.whole:
            counts = _heads(module, "num_attention_heads", "num_key_value_heads") | counts
        dims = cut_dims(module, path, style)
        if style.way == DIVIDED:
            counts[f"{name}, which is {target}"] = target
        elif style.way == EXPERTS:
            width, unit = (
                target.down_proj.shape[dims[1][2]],
                _GROUPED_ROW_BYTES // precision.products.itemsize,
            )
            unit = 1 if width % unit else unit
            counts[f"the experts' width of {width} into multiples of {unit}"] = width // unit
        elif dims and (not style.whole or (style.way == ROWS and not isinstance(target, nn.Embedding))):
            owner, attribute, dim, fused = dims[0]
            width = getattr(owner, attribute).shape[dim] // fused
            counts[f"the width of {name}, which is {width}"] = width
    return counts


def _context_counts(config: Config, module: nn.Module) -> dict[str, int]:
    tensor = config.parallel.tensor
    left = f" that parallel.tensor={tensor} leaves each rank" * (tensor > 1)
    heads = {
        f"the {count // tensor} attention heads{left}": count // tensor
        for count in _heads(module, "num_attention_heads").values()
    }
    shared = tensor if shares_tokens(config) else 1
    over = f" over parallel.tensor={shared}" * (shared > 1)
    return heads | {f"the length of {length}{over}": length // shared for length in config.lengths}


def _expert_counts(config: Config, module: nn.Module) -> dict[str, int]:
    if not (planned := planned_experts(module)):
        lack = "no plan for its experts" if routed_experts(module) else "none that take a router's choice"
        raise BadInput(
            f"parallel.expert needs stacked experts with a plan, and {config.model.label} has {lack}"
        )
    stacks: list[Any] = [module.get_submodule(path) for path in planned]
    return {f"the {each.num_experts} experts": each.num_experts for each in stacks}
