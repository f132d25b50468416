"""Runs and times single steps, and warms an arm up."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from distbench.compile.compiler import Compiler, uses_cuda_graphs
from distbench.data.batches import Batch
from distbench.errors import InvalidRun
from distbench.parallel.view_writes import watching_views
from distbench.results.progress import Progress
from distbench.runtime.attempts import T, attempt
from distbench.runtime.nested import tensors_in
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import alloc_retries, release_memory
from distbench.workload.tasks.task import Task, Work

_MOST_EXTRA_WARMUPS = 3  # for guards that settle late; a model that needs more recompiles for ever
_MOST_SCALE_HALVINGS = 24
_MOST_CAPTURING_ROUNDS = 10  # in warm-up; the timing waits for CUDA graphs again


@dataclass(frozen=True)
class Harness:
    ranks: Ranks
    compiler: Compiler
    progress: Progress

    @contextmanager
    def arm(self, name: str) -> Iterator[None]:
        """Announces a step, and runs the body eager or compiled."""
        self.progress.step(name)
        with self.compiler.arm(name):
            yield

    def run(self, work: Callable[[], T], communicates: bool = False) -> T:
        """Attempts one stage of the check, and frees its models: hooks tie them into cycles."""
        self.progress.step("eager")
        value = attempt(work, self.ranks, communicates)
        release_memory(self.ranks.device)
        return value


@dataclass(frozen=True)
class Sample:
    """One step on one rank."""

    ms: float
    loss: float | None
    compiled_calls: int
    new_graphs: int
    skipped: bool  # the loss scaler dropped the update
    work: Work
    why_recompiled: str | None
    alloc_retries: int | None
    captures: int  # of CUDA graphs
    replays: int
    grad_norm: float | None


class Stepper:
    def __init__(self, task: Task, harness: Harness) -> None:
        self.task, self.workload, self.harness = task, task.workload, harness
        self.ranks, self.compiler = harness.ranks, harness.compiler
        self.drawn = 0  # steps whose batches have been made
        self.full_steps: list[int] = []  # those of them that have the whole seq_len
        self._first = True
        self._shapes: dict[int | None, list[object]] = {}  # of the first batch of each length

    @property
    def uses_cuda_graphs(self) -> bool:
        return uses_cuda_graphs(self.compiler.settings, self.ranks.device)

    def next_batches(self, length: int | None = None) -> list[Batch]:
        self.drawn += 1
        if length in (None, self.workload.config.seq_len):
            self.full_steps.append(self.drawn - 1)
        batches = self.workload.step_batches(self.drawn - 1, length)
        shapes: list[object] = [tensor.shape for tensor in tensors_in(batches)]
        self.compiler.ragged |= self._shapes.setdefault(length, shapes) != shapes
        return batches

    def time(
        self, arm: str, batches: list[Batch], length: int, watch: AbstractContextManager[None] | None = None
    ) -> list[Sample]:
        """Runs one step, and returns every rank's sample."""
        compiler, scale = self.compiler, self.task.loss_scale()
        calls, graphs, retries = compiler.calls, compiler.graphs, alloc_retries(self.ranks.device)
        captures, replays = compiler.cuda_graphs.captures, compiler.cuda_graphs.replays
        with self.harness.arm(arm), watch or nullcontext(), without_collector():
            self.ranks.barrier()
            start = time.perf_counter()
            loss = self.task.step(batches)
            self.ranks.synchronize()
            elapsed = time.perf_counter() - start
        self.workload.strategy.check_step(self.task.model, self.task.optimizer)
        sample = Sample(
            ms=1000 * elapsed,
            loss=None if loss is None else loss.item(),
            compiled_calls=compiler.calls - calls,
            new_graphs=compiler.graphs - graphs,
            skipped=self.task.loss_scale() < scale,
            work=self.task.work(batches, length),
            why_recompiled=compiler.why_recompiled() if compiler.graphs > graphs else None,
            alloc_retries=None if retries is None else (alloc_retries(self.ranks.device) or 0) - retries,
            captures=compiler.cuda_graphs.captures - captures,
            replays=compiler.cuda_graphs.replays - replays,
            grad_norm=None if self.task.grad_norm is None else self.task.grad_norm.item(),
        )
        return self.ranks.gather(sample)

    def warm_up(self, arm: str, steps: int) -> float:
        """Runs until nothing compiles any more, and returns the seconds that compiling added."""
        rounds = [self._round(arm)]
        for _ in range(_MOST_SCALE_HALVINGS):
            if not any(sample.skipped for samples in rounds[-1] for sample in samples):
                break
            rounds.append(self._round(arm))
        else:
            raise InvalidRun(
                "gradients are not finite in fp16 at any loss scale, so no update would be timed"
            )
        most = len(rounds) + max(steps, 1) + _MOST_EXTRA_WARMUPS
        while len(rounds) < steps or (_compiled_anew(rounds[-1]) and len(rounds) < most):
            rounds.append(self._round(arm))
        for _ in range(_MOST_CAPTURING_ROUNDS):
            if not any(sample.captures for samples in rounds[-1] for sample in samples):
                break
            rounds.append(self._round(arm))
        if _compiled_anew(rounds[-1]):
            samples = [sample for step in rounds[-1] for sample in step]
            raise InvalidRun(f"the model recompiles on every step; {why_recompiled(samples)}")
        steady = _seconds(rounds[-1])
        return sum(max(0.0, _seconds(samples) - steady) for samples in rounds if _compiled_anew(samples))

    def _round(self, arm: str) -> list[list[Sample]]:
        watched = arm == "eager"  # dynamo would trace the hooks
        return [
            self.time(arm, self.next_batches(length), length, self._watching() if watched else None)
            for length in self.workload.config.lengths
        ]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Looks for what FSDP cannot bear, in a step whose time does not count."""
        model, strategy = self.task.model, self.workload.strategy
        # Only the first step: on hundreds of ranks the comparisons take seconds.
        compared = strategy.in_lockstep(model, self.task.watched_passes) if self._first else nullcontext()
        self._first = False
        with watching_views(strategy.units(model), self.harness.progress.saw_written_view), compared:
            yield


@contextmanager
def without_collector() -> Iterator[None]:
    """A collection pauses one rank, and with it all."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def why_recompiled(samples: list[Sample]) -> str:
    return next(sample.why_recompiled for sample in samples if sample.why_recompiled)


def _compiled_anew(steps: list[list[Sample]]) -> bool:
    return any(sample.new_graphs for samples in steps for sample in samples)


def _seconds(steps: list[list[Sample]]) -> float:
    return sum(max(sample.ms for sample in samples) for samples in steps) / 1000
