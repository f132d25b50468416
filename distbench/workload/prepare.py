"""From a config to a workload. It checks everything that it can before any weight exists."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from distbench.compile.compiler import check_backend, resolve_settings
from distbench.config.schema import Config, ParallelConfig
from distbench.data.batches import Batches, find_batches
from distbench.data.kinds import kind_for_data, with_true_length
from distbench.data.vision import NoRoomForImage
from distbench.errors import BadInput
from distbench.models import repository
from distbench.models.blueprint import find_blueprint
from distbench.models.layout import find_layout, keep_first_layers, untied, with_units
from distbench.models.quirks import with_known_plan, with_known_quirks
from distbench.models.weights import Blueprint, build_skeleton
from distbench.parallel.strategy import make_strategy
from distbench.recipe.levers import find_recipe
from distbench.results.record import ModelFacts
from distbench.runtime.precision import resolve_precision
from distbench.runtime.ranks import Ranks
from distbench.transforms import trainable
from distbench.transforms.order import ORDER
from distbench.transforms.transform import Site
from distbench.workload.assemble import parameter_shapes
from distbench.workload.degrees import check_degrees
from distbench.workload.dtypes import dtype_changes
from distbench.workload.split import find_split
from distbench.workload.tasks import task_type
from distbench.workload.workload import Workload

_T = TypeVar("_T")


def prepare(config: Config, ranks: Ranks, stands_for: torch.device | None = None) -> Workload:
    """Raises BadInput for what cannot work on the ranks' device, or on the one that it stands for.

    It downloads no weights and never communicates, so the ranks need no process group.
    """
    try:
        return _prepare(config, ranks, stands_for)
    except NoRoomForImage as short:
        if not config.model.room_for_image:
            raise
        image = short.image_tokens
    length = (image + config.seq_len) * (2 if config.compile.dynamic else 1)  # which halves it
    workload = _prepare(replace(config, seq_len=length), ranks, stands_for)
    note = (
        f"seq_len is {length:,} instead of {config.seq_len:,}, since an image alone fills {image:,} positions"
    )
    return replace(workload, notes=[note, *workload.notes])


def prepare_given(config: Config, ranks: Ranks, blueprint: Blueprint) -> Workload:
    """The same for a model that exists already. One without a kind has no batches to be probed with."""
    return _prepare(config, ranks, None, blueprint)


def _prepare(
    config: Config, ranks: Ranks, stands_for: torch.device | None, given: Blueprint | None = None
) -> Workload:
    device, target = ranks.device, stands_for or ranks.device
    config, notes = _suited_to(target, config)
    precision = resolve_precision(config.precision, device)
    config = replace(config, device=target.type, precision=precision.name)  # type: ignore[arg-type]
    config = replace(config, compile=resolve_settings(config.compile, config.generates, target))
    strategy = make_strategy(config.parallel, ranks)
    strategy.check(config.trains)
    check_backend(config.compile, target, precision.name)

    if given is None:
        repository.is_on_hub(config.model)  # refuses a revision that would have no effect
    blueprint = given or replace(find_blueprint(config.model), needs_values=stands_for is None)
    blueprint = replace(blueprint, kind=kind_for_data(config, blueprint.kind))
    skeleton = build_skeleton(blueprint, config.seed, device, to_fill=False)
    module = skeleton.module
    config = replace(config, model=with_known_quirks(config.model, module))
    if config.parallel.tensor > 1:
        config = replace(config, model=with_known_plan(config.model, module))
    layout = find_layout(module, config.model)
    check_degrees(config, blueprint.kind, module, strategy.mesh, precision)
    adapted, adapter_notes = trainable.apply_to_draft(skeleton, layout.blocks, config)
    if adapted:  # blocks that were alike may now differ in what they train
        layout = replace(layout, pattern=layout.pattern and find_layout(module, config.model).pattern)
    draft = Site(module, layout.blocks, simulated=stands_for is not None)
    transforms = [transform for choose in ORDER if (transform := choose(config, draft))]
    mesh = strategy.mesh
    if given and not given.kind:
        batches = Batches(
            config.seed, config.rows, config.seq_len, None, None, mesh.dp_size, custom=lambda *_: {}
        )
    else:
        batches = find_batches(config, blueprint.kind, module, mesh.dp_size, mesh.dp_rank, draft.simulated)
    config = with_true_length(config, batches.maker)

    def spare(depth: int | None) -> tuple[nn.Module, list[str]]:
        # On the CPU, like the batch that probes it: a buffer on another device would fail the probe.
        shallow = build_skeleton(blueprint, config.seed, torch.device("cpu"), to_fill=False).module
        return shallow, (keep_first_layers(shallow, layout, depth) if depth else layout).blocks

    of_each_kind = partial(spare, max(2, layout.pattern.span) if layout.pattern else None)
    split = find_split(config, module, layout.blocks, of_each_kind, batches, mesh)
    recipe = find_recipe(config, precision, module, lambda: spare(1)[0], layout, batches, strategy)
    if "end_units" in recipe.levers:
        layout = with_units(module, layout, untied(module, [recipe.embedding, recipe.head]))
    scalars = [name for name, parameter in module.named_parameters() if parameter.dim() == 0]
    facts = ModelFacts(
        name=config.model.name,
        parameters=sum(p.numel() for p in module.parameters()),
        trainable_parameters=sum(p.numel() for p in module.parameters() if p.requires_grad),
        architecture=type(module).__name__,
        revision=blueprint.commit,
        token_unit=batches.token_unit,
        changes=[
            *blueprint.changes,
            *adapted,
            *(f"{name} has shape (1,) instead of (): FSDP cannot shard a scalar" for name in scalars),
            *(change for transform in transforms for change in transform.changes),
            *dtype_changes(module, precision, strategy),
        ],
    )
    notes += [*adapter_notes, *(note for transform in transforms for note in transform.notes)]
    notes += [*(layout.notes if strategy.shards else ()), *skeleton.notes, *batches.notes, *recipe.notes]
    notes += split.notes
    shapes = parameter_shapes(module)
    workload = Workload(
        config, precision, strategy, transforms, recipe, blueprint, layout, batches, facts, notes, shapes
    )
    return task_type(config).prepare(replace(workload, split=split), module)


def pin_revision(config: Config, ranks: Ranks) -> Config:
    """Returns the config with `model.revision` as a commit, if the model is one from the hub.

    All ranks call it. Rank 0 asks the hub and tells the others, unless the revision is a commit already.
    """
    if not repository.is_on_hub(config.model):
        return config
    repository.link_to(repository.hub_id(config.model)).reopen()
    if repository.is_commit(config.model.revision):
        return config
    commit = _in_turn(ranks, ranks.rank == 0, lambda: repository.find_files(config.model).commit)
    return replace(config, model=replace(config.model, revision=commit))


def _in_turn(ranks: Ranks, mine: bool, work: Callable[[], _T]) -> _T | None:
    """Does the work if it is this rank's turn. All ranks get rank 0's answer, or any rank's refusal."""
    answer, refusal = None, None
    try:
        answer = work() if mine else None
    except BadInput as error:
        refusal = str(error)
    answers, refusals = zip(*ranks.gather((answer, refusal)), strict=True)
    if any(refusals):
        raise BadInput(next(filter(None, refusals)))
    return answers[0]


def fetch_model(config: Config) -> None:
    """Downloads into the hub's cache all that a run of this config reads, or raises BadInput."""
    if not repository.is_on_hub(config.model):
        return
    from distbench.models import hub  # transformers takes seconds to import

    pretrained = hub.from_hub(config.model).pretrained
    if config.data != "synthetic":
        hub.load_tokenizer(config.model)
    elif pretrained and config.generates:  # for the sample of its text, which a run can do without
        with suppress(BadInput):
            hub.load_tokenizer(config.model, needed=False)
    if pretrained:
        pretrained.fetch()


def fetch_for_all(config: Config, ranks: Ranks) -> None:
    """Rank 0 fetches the model, and then one rank of each host, whose cache may be another.

    All ranks call it with a pinned config. After it, none of them asks the hub.
    """
    if not repository.is_on_hub(config.model):
        return
    from distbench.models import hub  # noqa: F401 (so that all ranks import it side by side)

    link = repository.link_to(repository.hub_id(config.model))
    _in_turn(ranks, ranks.rank == 0, partial(fetch_model, config))
    link.waited_s = ranks.gather(link.waited_s)[0]  # what rank 0 has waited for in vain, no other does
    _in_turn(ranks, ranks.rank > 0 and ranks.rank % ranks.local_size == 0, partial(fetch_model, config))
    link.close()


def _suited_to(device: torch.device, config: Config) -> tuple[Config, list[str]]:
    """Returns a config whose `parallel` works on that kind of device, and a note if that took a change."""
    if device.type == "cpu" and config.parallel.cpu_offload:
        raise BadInput("parallel.cpu_offload needs a GPU: on device=cpu everything is in host memory already")
    if device.type != "mps" or not config.parallel.traits.communicates:
        return config, []
    if config.parallel != ParallelConfig("fsdp"):
        raise BadInput("torch has no collectives for MPS; use parallel=none, or device=cpu")
    note = "parallel=none stands in for fsdp: torch cannot shard on MPS, which has one device"
    return replace(config, parallel=ParallelConfig("none")), [note]
