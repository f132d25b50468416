"""Decides how a model is split over the mesh, and refuses one that would come out wrong."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from distbench.compile.router_logits import collects_router_logits
from distbench.config.schema import TEXT_KINDS, Config
from distbench.data.batches import Batch, Batches
from distbench.data.draws import text_config
from distbench.errors import BadInput
from distbench.models.linears import routed_experts
from distbench.parallel.expert import planned_experts
from distbench.parallel.mesh import CONTEXT, EXPERT, TENSOR, Mesh
from distbench.parallel.split import Split
from distbench.parallel.tensor_plan import stated_plan
from distbench.recipe.ends import NoPlainHead, balancing_weight, find_end, find_label_shift
from distbench.runtime.nested import map_tensors
from distbench.transforms.attention import is_of_transformers
from distbench.transforms.packing import why_tokens_mix
from distbench.workload.degrees import shares_tokens
from distbench.workload.probe import STRETCH, AlongTheRow, Probe

Spare = Callable[[], tuple[nn.Module, list[str]]]
_PROBE_LENGTH = 8


def find_split(
    config: Config, module: nn.Module, blocks: list[str], spare: Spare, batches: Batches, mesh: Mesh
) -> Split:
    """`module` has the run's adapters. `spare` builds a stock skeleton, which may be taken apart."""
    parallel = config.parallel
    if not parallel.degrees:
        return Split()
    _check_experts(config, module, blocks)
    plan = stated_plan(module, config.model.tensor_plan) if parallel.tensor > 1 else {}
    split = Split(tuple(parallel.degrees), plan, shares_tokens(config))
    if parallel.context > 1:
        _refuse_context(config, _obstacle_to_context(config, module, batches))
    if config.trains and parallel.ranks_a_batch > 1:
        split = _with_loss(split, config, spare, batches)
    if parallel.context > 1:
        _refuse_context(config, _probe_context(split, spare, batches, mesh))
    if parallel.tensor > 1 or parallel.expert > 1:
        split = _probed(
            split, config, Probe(spare, _probe_batch(config, batches, parallel.ranks_a_batch), mesh)
        )
    return replace(split, length_multiple=_length_multiple(config, module, split))


def _check_experts(config: Config, module: nn.Module, blocks: list[str]) -> None:
    axis = next((axis for axis in (EXPERT, TENSOR) if axis in config.parallel.degrees), None)
    if axis and any(path.endswith(".base_layer") for path in routed_experts(module)):
        raise BadInput(
            f"parallel.{axis}={config.parallel.degrees[axis]} cannot be used with lora.targets that name "
            "stacked experts; adapt only linear layers"
        )
    inside = tuple(f"{block}." for block in blocks)
    if axis == EXPERT and not all(path.startswith(inside) for path in planned_experts(module)):
        raise BadInput(
            f"parallel.expert={config.parallel.expert} cannot be used with a model.wrap that leaves the "
            "experts outside the blocks; name the class of the layers"
        )


def _probe_batch(config: Config, batches: Batches, pieces: int) -> Batch:
    """One short row, unless the model's length is not the run's to choose."""
    if batches.custom:
        return batches.make(0, 0)
    if config.model.fixed_length or batches.kind not in TEXT_KINDS:
        return batches.probe(config.seq_len)
    length = pieces * max(_PROBE_LENGTH, math.ceil(config.model.min_seq_len / pieces))
    return batches.probe(min(length, config.seq_len))


def _with_loss(split: Split, config: Config, spare: Spare, batches: Batches) -> Split:
    """distbench takes the loss itself, if the model's own is the cross-entropy of the logits it returns."""
    module = spare()[0]
    head = find_end(module, "get_output_embeddings", nn.Linear, exactly=False)
    try:
        if head is None or batches.custom:
            raise NoPlainHead("that takes a model.kind, and an nn.Linear from get_output_embeddings()")
        batch = _probe_batch(config, batches, 1)
        if collects_router_logits(module):
            balancing_weight(module)  # refuses a model that does not state it
            batch |= {"output_router_logits": False}
        return replace(split, head=head, shifted_labels=find_label_shift(module, head, batch))
    except NoPlainHead as reason:
        need = f"a loss that is the plain cross-entropy of its logits, and {reason}"
    if CONTEXT in split.axes:
        _refuse_context(config, f"it needs {need}")
    return replace(split, notes=(f"each tensor rank takes the whole loss, since sharing it needs {need}",))


def _refuse_context(config: Config, obstacle: str | None) -> None:
    if obstacle:
        raise BadInput(f"parallel.context cannot split the rows of {config.model.label}: {obstacle}")


def _obstacle_to_context(config: Config, module: Any, batches: Batches) -> str | None:
    if not is_of_transformers(module) or batches.kind != "causal_lm" or batches.custom:
        return "it takes a causal language model of transformers, and batches of text"
    settings = text_config(module.config)
    ropes = getattr(settings, "rope_parameters", None) or {}
    for rope in (ropes, *(each for each in ropes.values() if isinstance(each, dict))):
        kind, short = str(rope.get("rope_type")), rope.get("original_max_position_embeddings")
        if "dynamic" in kind or kind == "longrope":
            short = short if kind == "longrope" and short else settings.max_position_embeddings
            if config.seq_len > short:
                return f"beyond seq_len={short}, its {kind} RoPE would scale each stretch by another factor"
    return why_tokens_mix(module)


def _probe_context(split: Split, spare: Spare, batches: Batches, mesh: Mesh) -> str | None:
    # Two rows, so that a mixture's flattened tokens are not taken for a row.
    batch = map_tensors(batches.probe(STRETCH * mesh.size(CONTEXT)), lambda row: row.repeat(2, 1))
    mode = AlongTheRow()
    failure = Probe(spare, batch, mesh).failure(replace(split, axes=(CONTEXT,), sequence=False), mode)
    if mode.found or failure:
        return mode.found or failure
    return None if mode.attended else "its attention does not go through transformers' attention interface"


def _probed(split: Split, config: Config, probe: Probe) -> Split:
    """Gives up sequence parallelism if the model does not run with it, and refuses it if it still fails."""
    if (failure := probe.failure(split)) is None:
        return split
    if split.sequence:
        note = f"sequence parallelism is off, since the model does not bear it: {failure}"
        split = replace(split, sequence=False, notes=(*split.notes, note))
        if (failure := probe.failure(split)) is None:
            return split
    if probe.failure(Split()):  # it needs real values, so only the run can tell
        return split
    axes = [axis for axis in (TENSOR, EXPERT) if axis in split.axes]
    raise BadInput(
        f"{config.model.label} does not run with {' and '.join(f'parallel.{axis}' for axis in axes)} by its "
        f"plan: {failure}" + "; model.tensor_plan can give it another" * (TENSOR in axes)
    )


def _length_multiple(config: Config, module: nn.Module, split: Split) -> int:
    """With routing=balanced, each piece of a row must also begin with the first expert, as the whole does."""
    pieces = config.parallel.context * (config.parallel.tensor if split.sequence else 1)
    if config.routing != "balanced" or pieces == 1:
        return pieces
    stacks: list[Any] = [module.get_submodule(path) for path in routed_experts(module)]
    experts = math.lcm(*(each.num_experts for each in stacks))
    top_k = getattr(text_config(getattr(module, "config", None)), "num_experts_per_tok", None) or 1
    multiple = pieces * experts // math.gcd(experts, top_k)
    if any(length % multiple for length in config.lengths):
        keys = " and ".join(f"parallel.{axis}" for axis in (TENSOR, CONTEXT) if axis in split.axes)
        raise BadInput(f"routing=balanced with {keys} needs a seq_len that is a multiple of {multiple}")
    return multiple
