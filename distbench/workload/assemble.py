"""Builds the live models of a workload: the one under test, and the plain ones of the check."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler
from distbench.data.batches import Batch
from distbench.models.blueprint import loss_of
from distbench.models.layout import Layout, keep_first_layers
from distbench.models.weights import Skeleton, build_skeleton, filler, names_of_parameters
from distbench.parallel.ddp import PROBED_BATCHES, has_unused_parameters
from distbench.parallel.strategy import Unfilled
from distbench.recipe.apply import tune_units
from distbench.runtime.precision import cast
from distbench.transforms import trainable
from distbench.transforms.transform import Role, Site
from distbench.workload.workload import Workload


def build_model(
    workload: Workload, compiler: Compiler, depth: int | None = None, to_check: bool = False
) -> nn.Module:
    return assemble(*make_skeleton(workload, depth, to_check), workload, compiler)


def assemble(
    skeleton: Skeleton, layout: Layout, workload: Workload, compiler: Compiler, probes_unused: bool = True
) -> nn.Module:
    """Makes the model under test: transformed, then filled and sharded one unit at a time."""
    module, strategy, dtype = skeleton.module, workload.strategy, workload.precision.weights
    trains = workload.config.trains
    site = Site(module, layout.blocks, workload.recipe, compiler, mesh=strategy.mesh, split=workload.split)
    _transform(site, workload, "arms")

    def forward(batch: Batch) -> Tensor:
        with workload.precision.autocast(workload.device):
            return loss_of(module(**batch))

    def leaves_some_unused() -> bool:
        batches = (batch for step in range(PROBED_BATCHES) for batch in workload.step_batches(step))
        with compiler.arm("eager"):
            return trains and probes_unused and has_unused_parameters(module, forward, batches)

    # In training, the shards are the fp32 master weights, and the strategy casts them as it gathers.
    # A frozen weight needs no master.
    stored = torch.float32 if trains and strategy.shards else dtype
    fill = filler(skeleton, workload.device, partial(cast, dtype=stored), partial(cast, dtype=dtype))
    model = strategy.apply(Unfilled(module, layout.units, fill, dtype, leaves_some_unused, layout.blocks))
    tune_units(model, workload.recipe, layout, workload.ranks)
    return model


def build_plain(
    workload: Workload,
    device: torch.device,
    convert: Callable[[Tensor], Tensor],
    depth: int | None = None,
    weights: Callable[[str], Tensor] | None = None,
    role: Role = "baseline",
) -> nn.Module:
    """Makes a whole, eager model from the same weights, or from those given, passed through `convert`."""
    skeleton, layout = make_skeleton(workload, depth, to_check=True)
    if weights:
        skeleton = replace(skeleton, value_of=weights)
    _transform(Site(skeleton.module, layout.blocks), workload, role)
    filler(skeleton, device, convert)("")
    return skeleton.module


def _transform(site: Site, workload: Workload, role: Role) -> None:
    for transform in workload.transforms:
        if role in transform.roles:
            transform.apply(site)


def count_by_training(workload: Workload, depth: int | None) -> tuple[int, int]:
    """Returns (trainable, frozen)."""
    facts = workload.facts
    if depth is None and facts.parameters and facts.trainable_parameters is not None:
        return facts.trainable_parameters, facts.parameters - facts.trainable_parameters
    twin = make_skeleton(workload, depth, to_check=True)[0].module
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in twin.parameters()]
    return sum(size for size, trains in sizes if trains), sum(size for size, trains in sizes if not trains)


def parameter_shapes(module: nn.Module) -> dict[tuple[str, ...], tuple[int, ...]]:
    return {tuple(names): tuple(p.shape) or (1,) for p, names in names_of_parameters(module).items()}


def make_skeleton(workload: Workload, depth: int | None, to_check: bool = False) -> tuple[Skeleton, Layout]:
    """Builds the model without weights. A `depth` keeps only that many layers of each stack.

    One `to_check` gets adapters that have left their start, where half of their gradients are zero. Its
    last blocks also train what those that were cut do, or a twin might have nothing that trains.
    """
    config, layout = workload.config, workload.layout
    skeleton = build_skeleton(workload.blueprint, config.seed, workload.device)
    module = skeleton.module
    choice = trainable.choose(config, module, layout.blocks) if trainable.changes_parameters(config) else None
    if depth:
        layout = keep_first_layers(module, layout, depth)
    if choice:
        choice = trainable.cut(choice, module, layout.blocks if to_check else []) if depth else choice
        skeleton = trainable.apply(skeleton, choice, config, moved=to_check)
    module.train(config.trains)
    return skeleton, layout
