"""All that is decided about a run before any weight exists."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from distbench.config.schema import Config
from distbench.data.batches import Batch, Batches, Labelling
from distbench.models.layout import Layout
from distbench.models.weights import Blueprint
from distbench.parallel.split import Split
from distbench.parallel.strategy import Strategy
from distbench.recipe.levers import Recipe
from distbench.results.record import DataFacts, ModelFacts
from distbench.runtime.precision import Precision, place
from distbench.runtime.ranks import Ranks
from distbench.transforms.transform import Transform


@dataclass(frozen=True)
class Workload:
    config: Config  # with device and precision resolved
    precision: Precision
    strategy: Strategy
    transforms: Sequence[Transform]
    recipe: Recipe
    blueprint: Blueprint
    layout: Layout
    batches: Batches
    facts: ModelFacts
    notes: list[str]
    parameter_shapes: dict[tuple[str, ...], tuple[int, ...]]  # whole, by all the names that each has
    split: Split = field(default_factory=Split)
    loss_scale: float = 2.0**16  # that training in fp16 starts from
    labelling: Labelling | None = None  # set from the live model, where the number of labels may vary
    generation_config: Any = None  # transformers' own, for task=generate

    @property
    def ranks(self) -> Ranks:
        return self.strategy.ranks

    @property
    def device(self) -> torch.device:
        return self.ranks.device

    @property
    def dp_rank(self) -> int:
        return self.strategy.mesh.dp_rank

    def describe_data(self) -> DataFacts | None:
        """All ranks call it."""
        facts, examples, config = self.batches.facts, self.batches.examples, self.config
        if not (facts and examples and self.batches.ragged):
            return facts
        taken = (
            examples.take(i, self.dp_rank, config.rows, config.seq_len) for i in range(config.grad_accum)
        )
        own = sum(len(row) for rows in taken for row in rows)
        return replace(facts, first_step_examples=sum(dict(self.ranks.gather((self.dp_rank, own))).values()))

    def step_batches(self, step: int, length: int | None = None) -> list[Batch]:
        """Makes this rank's batch for each micro-step, on the device."""
        rows, micro_steps = self.config.rows, self.config.grad_accum
        indices = range(step * micro_steps, (step + 1) * micro_steps)
        made = [self.batches.make(i, self.dp_rank, rows, length or self.config.seq_len) for i in indices]
        return place(made, self.device, self.precision.weights)
