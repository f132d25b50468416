"""What every task answers to: its step, what that counts for, and the outputs that the check compares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from distbench.config.schema import Config
from distbench.data.batches import Batch, Labelling
from distbench.data.examples import EXAMPLE_IDS
from distbench.models.cuts import cuts_of
from distbench.parallel.gradients import counted_elsewhere
from distbench.workload.workload import Workload

Mark = Callable[[str], AbstractContextManager[Any]]  # labels a part of a step for the profiler
Leader = dict[str, Tensor]  # the logits by which generation chooses; the first pass fills an empty one


def unmarked(_part: str) -> AbstractContextManager[Any]:
    return nullcontext()


@dataclass(frozen=True)
class Fill:
    """How the examples of a data file fill the rows of a step."""

    positions: int  # with the padding
    labelled: int
    pairs: int  # of a query and a key of the same example


@dataclass(frozen=True)
class Work:
    """What one step did on one rank."""

    num_tokens: int | None  # None if nothing in a custom batch can be called a token
    num_sequences: int
    complete: bool = True  # false if every sequence ended early, so that the step had fewer passes
    token_ms: list[float] | None = None  # when each pass had chosen its tokens, from the start of the step
    fill: Fill | None = None


@dataclass(frozen=True)
class Observer:
    """How the check wants a task's outputs."""

    keep: Callable[[Any, str], dict[str, Any]]  # reduces an output and its name to something small
    leader: Leader
    plain: bool = False  # the model is unsharded, and runs as its library does by default
    around: Callable[[], AbstractContextManager[Any]] | None = None  # wraps each forward pass


class Task(ABC):
    optimizer: torch.optim.Optimizer | None = None
    grad_norm: Tensor | None = None  # of the last step before it was clipped, if it was
    watched_passes: float = math.inf  # of the first step, in which the ranks compare their collectives

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        self.model, self.workload = model, workload
        self.cuts = cuts_of(model)

    @cached_property
    def copied(self) -> set[str]:
        """The parameters that another rank counts in a sum over the whole model."""
        strategy = self.workload.strategy
        return counted_elsewhere(strategy.parameters(self.model), self.cuts, strategy.mesh)

    @classmethod
    def prepare(cls, workload: Workload, module: nn.Module) -> Workload:
        """Adds what the task needs to know of the model, or raises BadInput if the model cannot do it."""
        return workload

    @classmethod
    def rounds(cls, config: Config) -> int:
        """The forward passes of a complete step."""
        return config.grad_accum

    @classmethod
    def planned_tokens(cls, workload: Workload) -> int:
        """The tokens of a complete step on one rank, without running it."""
        batches, config = workload.batches, workload.config
        if batches.examples:
            return round(config.grad_accum * config.rows * batches.examples.tokens_a_row(config.seq_len))
        num_tokens = batches.count_tokens(batches.make(0, 0) if batches.custom else {}, config.seq_len)
        return config.grad_accum * (num_tokens or 0)

    @classmethod
    def sample(cls, model: nn.Module, workload: Workload, arm: AbstractContextManager[None]) -> Any:
        """Runs in `arm` for a prompt and the text that follows it, if the task gives any worth reading."""
        return None

    @abstractmethod
    def step(self, batches: list[Batch], mark: Mark = unmarked) -> Tensor | None:
        """Runs one step, and returns its loss if it has one. It does not wait for the device."""

    @abstractmethod
    def checked_outputs(self, batches: list[Batch], observer: Observer) -> dict[str, Any]:
        """Runs a step that moves no weight, and returns what the observer kept of its outputs."""

    @abstractmethod
    def state_bytes(self, without: Container[str] = ()) -> dict[str, int]:
        """This rank's share of what lasts from step to step, by kind. It leaves those parameters out."""

    def work(self, batches: list[Batch], length: int) -> Work:
        """Counts the step that has just run on these batches."""
        if self.workload.batches.examples:
            return _work_on_examples(batches)
        counts = [self.workload.batches.count_tokens(batch, length) for batch in batches]
        return Work(total(counts), self.workload.config.rows * len(batches))

    def free_run(self, batch: Batch, plain: bool) -> list[list[int]]:
        """The tokens that the model generates by its own choices, a list for each sequence."""
        return []

    def loss_scale(self) -> float:
        return 1.0


def _work_on_examples(batches: list[Batch]) -> Work:
    """A sequence is an example, or in a stream a row."""
    ids = torch.cat([batch.get(EXAMPLE_IDS, torch.ones_like(batch["labels"])) for batch in batches]).cpu()
    lengths = torch.cat([row.bincount()[1:] for row in ids])
    labelled = sum(int(Labelling(shifted=True).count(batch)) for batch in batches)
    fill = Fill(ids.numel(), labelled, int(lengths.square().sum()))
    return Work(int(lengths.sum()), len(lengths), fill=fill)


def total(counts: list[int | None]) -> int | None:
    """Adds counts up, of which one that is unknown makes the sum unknown."""
    return None if None in counts else sum(count or 0 for count in counts)
