"""From a config to a live model. `prepare` checks everything that it can before any weight exists."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler, check_backend, keep_eager, resolve_settings
from distbench.config.schema import SHARDED, Config, ParallelConfig
from distbench.data.batches import Batch, Batches, Labelling, find_batches
from distbench.errors import BadInput
from distbench.models.blueprint import Blueprint, find_blueprint, loss_of
from distbench.models.layout import Layout, find_layout, untied, with_units
from distbench.models.quirks import with_known_quirks
from distbench.models.weights import Skeleton, build_skeleton, filler, names_of_parameters
from distbench.parallel import strategy as parallel
from distbench.parallel.lockstep import PROBED_BATCHES, has_unused_parameters
from distbench.recipe.apply import tune_module, tune_units
from distbench.recipe.levers import Tuning, find_tuning
from distbench.results.record import ModelFacts
from distbench.runtime.precision import Precision, cast, place, resolve_precision
from distbench.runtime.ranks import Ranks
from distbench.transforms.checkpointing import apply_checkpointing
from distbench.workload.dtypes import dtype_changes


@dataclass(frozen=True)
class Workload:
    config: Config  # with device and precision resolved
    device: torch.device
    precision: Precision
    mesh_shape: tuple[int, ...]
    blueprint: Blueprint
    layout: Layout
    batches: Batches
    facts: ModelFacts
    notes: list[str]
    tuning: Tuning
    parameter_shapes: dict[tuple[str, ...], tuple[int, ...]]  # whole, by all the names that each has
    labelling: Labelling | None = None  # set from the live model, where the number of labels may vary
    generation_config: Any = None  # transformers' own, for task=generate

    def step_batches(self, step: int, rank: int, length: int | None = None) -> list[Batch]:
        """One batch for each micro-step, on the device."""
        config, length = self.config, length or self.config.seq_len
        first = step * config.grad_accum
        made = [
            self.batches.make(first + i, rank, config.batch_size, length) for i in range(config.grad_accum)
        ]
        return place(made, self.device, self.precision.weights)


def prepare(
    config: Config,
    device: torch.device,
    world_size: int,
    local_size: int,
    stands_for: torch.device | None = None,
) -> Workload:
    """Needs no process group. Raises BadInput for what cannot work on `device`, or on what it stands for."""
    notes, target = [], stands_for or device
    if device.type == "mps" and config.parallel == ParallelConfig("fsdp"):
        notes.append("parallel=none stands in for fsdp: torch cannot shard on MPS, which has one device")
        config = replace(config, parallel=ParallelConfig("none"))
    elif device.type == "mps" and config.parallel.name != "none":
        raise BadInput("torch has no collectives for MPS; use parallel=none, or device=cpu")
    precision = resolve_precision(config.precision, device)
    config = replace(config, device=target.type, precision=precision.name)  # type: ignore[arg-type]
    config = replace(config, compile=resolve_settings(config.compile, config.task, target))
    mesh_shape = parallel.mesh_shape(config, world_size, local_size, target)
    check_backend(config.compile, target, precision.name)

    blueprint = replace(find_blueprint(config.model), needs_values=stands_for is None)
    skeleton = build_skeleton(blueprint, config.seed, device)
    module = skeleton.module
    config = replace(config, model=with_known_quirks(config.model, module))
    layout = find_layout(module, config.model)
    keep_eager(module, config.model.eager_methods)  # refuses a name that matches nothing
    batches = find_batches(config, blueprint.kind, module, world_size)

    def spare() -> nn.Module:
        shallow = build_skeleton(blueprint, config.seed, device).module
        _keep_first_layers(shallow, layout.blocks, 1)
        return shallow

    tuning = find_tuning(config, precision, module, spare, layout, batches, local_size)
    if "end_units" in tuning.levers:
        layout = with_units(module, layout, untied(module, [tuning.embedding, tuning.head]))
    facts = ModelFacts(
        name=config.model.name,
        parameters=sum(p.numel() for p in module.parameters()),
        trainable_parameters=sum(p.numel() for p in module.parameters() if p.requires_grad),
        architecture=type(module).__name__,
        token_unit="generated token, up to the end token"
        if config.task == "generate"
        else batches.token_unit,
        changes=[
            *_changes(blueprint, module, config),
            *dtype_changes(module, precision, config.parallel.name),
        ],
    )
    if config.task == "train" and not facts.trainable_parameters:
        raise BadInput(f"model={config.model.name} has no parameters to train")
    if config.checkpointing != "none" and not layout.blocks:
        raise BadInput("checkpointing needs blocks, and none were found; name their class in model.wrap")
    if config.compile.name != "none" and config.compile.scope == "block" and not layout.blocks:
        notes.append("no blocks were found, so the model is compiled whole")
    if config.parallel.name in SHARDED:
        notes += layout.notes
    notes += [*skeleton.notes, *batches.notes, *tuning.notes]
    shapes = {tuple(names): tuple(p.shape) or (1,) for p, names in names_of_parameters(module).items()}
    workload = Workload(
        config, device, precision, mesh_shape, blueprint, layout, batches, facts, notes, tuning, shapes
    )
    if config.task != "generate":
        return workload
    from distbench.workload import decoding  # transformers takes seconds to import

    decoding.check_can_generate(module, blueprint.kind, config.model.name)
    if blueprint.kind == "speech_seq2seq":
        notes.append("the prompt is the audio alone, so seq_len bears only on the reported loss")
    return replace(workload, generation_config=decoding.make_generation_config(config, module))


def _changes(blueprint: Blueprint, module: nn.Module, config: Config) -> list[str]:
    scalars = [name for name, parameter in module.named_parameters() if parameter.dim() == 0]
    return [
        *blueprint.changes,
        *(f"{name} has shape (1,) instead of (): FSDP cannot shard a scalar" for name in scalars),
        *(f"{name} is never compiled" for name in config.model.eager_methods),
        *(["compiled code draws its random numbers as eager code does"] if config.model.eager_random else []),
    ]


def build_model(workload: Workload, ranks: Ranks, compiler: Compiler, depth: int | None = None) -> nn.Module:
    return assemble(*make_skeleton(workload, depth), workload, ranks, compiler)


def assemble(
    skeleton: Skeleton, layout: Layout, workload: Workload, ranks: Ranks, compiler: Compiler
) -> nn.Module:
    """The model under test: checkpointed, compiled, then filled and sharded one unit at a time."""
    config, precision = workload.config, workload.precision
    module = skeleton.module
    tune_module(module, workload.tuning, compiler)
    if config.checkpointing != "none":
        for path in layout.blocks:
            apply_checkpointing(module.get_submodule(path), config.checkpointing)
    if config.compile.name != "none":
        keep_eager(module, config.model.eager_methods)
        compiler.apply(module, layout.blocks, generates=config.task == "generate")
    _allow_generation(module, config)

    # In training, FSDP's shards are the fp32 master weights, and it casts them as it gathers.
    masters = config.task == "train" and config.parallel.name in SHARDED
    fill = filler(
        skeleton, workload.device, partial(cast, dtype=torch.float32 if masters else precision.weights)
    )
    if config.parallel.name in ("fsdp", "hsdp"):
        shape = workload.mesh_shape
        parallel.apply_fsdp(module, layout.units, fill, config.parallel, precision, ranks, shape)
        tune_units(module, workload.tuning, layout, ranks)
        return module
    if config.parallel.name == "fsdp1":
        return parallel.apply_fsdp1(module, layout.units, fill, config.parallel, precision, ranks)
    fill("")
    if config.parallel.name == "ddp":
        with compiler.arm("eager"):
            unused = config.task == "train" and _has_unused_parameters(module, workload, ranks.rank)
        return parallel.apply_ddp(module, find_unused=any(ranks.gather(unused)))
    return module


def build_plain(
    workload: Workload,
    device: torch.device,
    convert: Callable[[Tensor], Tensor],
    depth: int | None = None,
    weights: dict[str, Tensor] | None = None,
) -> nn.Module:
    """The same weights, or those given, with nothing applied: whole, eager, and passed through `convert`."""
    skeleton, _ = make_skeleton(workload, depth)
    if weights:
        skeleton = replace(skeleton, value_of=weights.__getitem__)
    filler(skeleton, device, convert)("")
    _allow_generation(skeleton.module, workload.config)
    return skeleton.module


def _allow_generation(module: nn.Module, config: Config) -> None:
    if config.task == "generate":
        from distbench.workload.decoding import allow_generation

        allow_generation(module)


def count_parameters(workload: Workload, depth: int | None) -> int:
    if depth is None and workload.facts.parameters:
        return workload.facts.parameters
    return sum(parameter.numel() for parameter in make_skeleton(workload, depth)[0].module.parameters())


def make_skeleton(workload: Workload, depth: int | None) -> tuple[Skeleton, Layout]:
    skeleton = build_skeleton(workload.blueprint, workload.config.seed, workload.device)
    skeleton.module.train(workload.config.task == "train")
    if depth is None:
        return skeleton, workload.layout
    _keep_first_layers(skeleton.module, workload.layout.blocks, depth)
    present = dict(skeleton.module.named_modules())
    units, blocks = (
        [path for path in paths if path in present]
        for paths in (workload.layout.units, workload.layout.blocks)
    )
    return skeleton, replace(workload.layout, units=units, blocks=blocks)


def _keep_first_layers(module: nn.Module, blocks: list[str], depth: int) -> None:
    """Shortens each list of like layers that holds blocks."""
    for path, part in list(module.named_modules()):
        holds_blocks = any(block.startswith(f"{path}.") for block in blocks)
        if isinstance(part, nn.ModuleList | nn.Sequential) and holds_blocks and len({*map(type, part)}) == 1:
            del part[depth:]


def _has_unused_parameters(module: nn.Module, workload: Workload, rank: int) -> bool:
    """DDP fails on them unless told, and telling it without need slows each step."""

    def forward(batch: Batch) -> Tensor:
        with workload.precision.autocast(workload.device):
            return loss_of(module(**batch))

    batches = (batch for step in range(PROBED_BATCHES) for batch in workload.step_batches(step, rank))
    return workload.config.parallel.find_unused_parameters or has_unused_parameters(module, forward, batches)
