"""Reads a tensor-parallel plan, which gives a style for each pattern of paths, and finds what it cuts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import nn

from distbench.errors import BadInput, unknown
from distbench.models.linears import routed_experts
from distbench.models.names import plan_pattern
from distbench.models.weights import names_of_parameters


@dataclass(frozen=True)
class Style:
    """A layer is cut by its outputs (`columns`) or its inputs (`rows`). An attribute is `divided`.

    A module whose parameters are cut by entries of their own has its output `summed`.
    """

    way: str
    fused: int = 1
    whole: bool = False  # it gathers its output, or takes its own part of a whole input


COLUMNS, ROWS, DIVIDED, EXPERTS, SUMMED = "columns", "rows", "divided", "experts", "summed"
# transformers' names, and two of distbench's. A layer that stays whole needs no style for its gradient.
STYLES = {
    **dict.fromkeys(("colwise", "unit_colwise"), Style(COLUMNS)),
    **dict.fromkeys(
        ("colwise_gather_output", "colwise_rep", "embedding_colwise"), Style(COLUMNS, whole=True)
    ),
    "packed_colwise": Style(COLUMNS, fused=2),
    "qkv_colwise": Style(COLUMNS, fused=3),
    **dict.fromkeys(("rowwise", "unit_rowwise"), Style(ROWS)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), Style(ROWS, whole=True)),
    "packed_rowwise": Style(ROWS, fused=2),
    "moe_tp_experts": Style(SUMMED),
    "divided": Style(DIVIDED),
    **dict.fromkeys(
        ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params", "sequence_parallel")
    ),
}
Plan = dict[str, Style]  # by the path of a module, a parameter or an attribute


def stated_plan(module: nn.Module, own: Mapping[str, str]) -> Mapping[str, str]:
    """`model.tensor_plan`, or else that of transformers, in which a head's entry alone is no plan."""
    theirs = getattr(module, "tp_plan", None) or {}
    return own or (theirs if any("*" in pattern for pattern in theirs) else {})


def resolve_plan(module: nn.Module, stated: Mapping[str, str]) -> Plan:
    """Adds the vocabulary and the stacked experts, which are cut in one way whatever the plan says."""
    experts, ends = routed_experts(module), _vocabulary_layers(module)
    decided = tuple(f"{path}." for path in (*experts, *ends))
    plan = {}
    for pattern, paths in match_plan(module, stated).items():
        for path in (path for path in paths if not f"{path}.".startswith(decided)):
            if stated[pattern] not in STYLES:
                raise unknown(f"style of {pattern} for parallel.tensor", stated[pattern], STYLES)
            if style := STYLES[stated[pattern]]:
                plan[path] = style
    plan |= {path: Style(EXPERTS) for path in experts if _has_plain_widths(module.get_submodule(path))}
    return plan | {path: style for path, style in ends.items() if style}


def match_plan(module: nn.Module, stated: Mapping[str, str]) -> dict[str, list[str]]:
    """The paths that each pattern matches."""
    paths = list(_paths(module))
    return {pattern: list(filter(plan_pattern(pattern).fullmatch, paths)) for pattern in stated}


def _paths(module: nn.Module) -> Iterator[str]:
    for path, part in module.named_modules():
        numbers = (name for name, value in vars(part).items() if type(value) is int)
        yield from (f"{path}.{name}".lstrip(".") for name in (*part._modules, *part._parameters, *numbers))


def _vocabulary_layers(module: nn.Module) -> dict[str, Style | None]:
    """The embedding, the head, and each layer that is tied to one. Those without a style stay whole."""
    names, found = names_of_parameters(module), dict[str, Style | None]()
    paths = {part: path for path, part in module.named_modules()}
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        try:
            weight = getattr(module, getter)().weight
        except (AttributeError, NotImplementedError):
            continue
        owners = [module.get_submodule(name.rpartition(".")[0]) for name in names.get(weight, ())]
        plain = all(isinstance(own, nn.Embedding | nn.Linear) and not own._modules for own in owners)
        for owner in owners:
            path = paths[owner].removesuffix(".base_layer")
            style = Style(ROWS if isinstance(owner, nn.Embedding) else COLUMNS, whole=True)
            found[path] = style if plain else None
    return found


def _has_plain_widths(experts: Any) -> bool:
    """Whether they follow transformers' interface, with nothing after the second product."""
    return hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False)


def target_of(module: nn.Module, path: str) -> Any:
    return reduce(getattr, path.split("."), module)


def cut_layers(layer: nn.Module, style: Style) -> list[nn.Module]:
    """The layer itself, or of one with an adapter of peft, the base and the matrix on the same side."""
    if not hasattr(layer, "base_layer"):
        return [layer]
    adapted: Any = layer
    return [adapted.base_layer, *(adapted.lora_B if style.way == COLUMNS else adapted.lora_A).values()]


def cut_dims(module: nn.Module, path: str, style: Style) -> list[tuple[nn.Module, str, int, int]]:
    """The (owner, attribute, dimension, fused matrices) of each parameter that an entry cuts."""
    target, (parent, _, name) = target_of(module, path), path.rpartition(".")
    if style.way == EXPERTS:
        return _expert_dims(target)
    if isinstance(target, int) != (style.way == DIVIDED) or target is None:
        raise BadInput(f"parallel.tensor cannot split {path}: `divided` is the one style of a whole number")
    if style.way in (DIVIDED, SUMMED):
        return []
    if isinstance(target, nn.Parameter):
        dim = max(target.dim() - (2 if style.way == COLUMNS else 1), 0)
        return [(module.get_submodule(parent), name, dim, style.fused)]
    found = []
    for layer in cut_layers(target, style):
        # GPT-2's Conv1D and an embedding hold their inputs first.
        transposed = isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D"
        if not (transposed or isinstance(layer, nn.Linear)) or layer._modules:
            kind = type(layer).__name__
            raise BadInput(f"parallel.tensor cannot split {path}: a {kind} is no linear layer or embedding")
        found.append((layer, "weight", int(transposed == (style.way == COLUMNS)), style.fused))
        if style.way == COLUMNS and layer._parameters.get("bias") is not None:
            found.append((layer, "bias", 0, style.fused))
    return found


def _expert_dims(experts: Any) -> list[tuple[nn.Module, str, int, int]]:
    """Each expert's inner width. Where gate and up alternate, one run of columns holds pairs of them."""
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    fused = 2 if experts.has_gate and getattr(experts, "is_concatenated", True) else 1
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    biases = [(experts, f"{up}_bias", 1, fused)] * experts.has_bias
    return [(experts, up, outputs, fused), (experts, "down_proj", inputs, 1), *biases]
