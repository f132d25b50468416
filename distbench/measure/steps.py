"""Runs and times single steps, and warms an arm up."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor
from torch.utils._pytree import tree_leaves

from distbench.compile.compiler import Compiler, uses_cuda_graphs
from distbench.data.batches import Batch
from distbench.errors import InvalidRun
from distbench.guard.job import Job
from distbench.parallel import lockstep
from distbench.parallel.view_writes import watching_views
from distbench.runtime.ranks import Ranks
from distbench.workload.prepare import Workload
from distbench.workload.tasks import Task
from distbench.workload.tasks.infer import Decoded

_MOST_EXTRA_WARMUPS = 3  # for guards that settle late; a model that needs more recompiles for ever
_MOST_SCALE_HALVINGS = 24


@dataclass(frozen=True)
class Sample:
    """One step on one rank."""

    ms: float
    loss: float | None
    compiled_calls: int
    new_graphs: int
    skipped: bool  # the loss scaler dropped the update
    decoded: Decoded | None
    why_recompiled: str | None = None
    updates: int = 0  # a checksum of which parameters this rank has updated


@dataclass
class Stepper:
    task: Task
    workload: Workload
    ranks: Ranks
    compiler: Compiler
    job: Job
    drawn: int = 0
    _first: bool = True
    _shapes: dict[int | None, list[object]] = field(default_factory=dict)  # of the first batch of a length

    def next_batches(self, length: int | None = None) -> list[Batch]:
        self.drawn += 1
        batches = self.workload.step_batches(self.drawn - 1, self.ranks.rank, length)
        shapes: list[object] = [leaf.shape for leaf in tree_leaves(batches) if isinstance(leaf, Tensor)]
        self.compiler.ragged |= self._shapes.setdefault(length, shapes) != shapes
        return batches

    def time(
        self, arm: str, batches: list[Batch], watch: AbstractContextManager[None] | None = None
    ) -> list[Sample]:
        """Runs one step, and returns every rank's sample."""
        compiler, scale = self.compiler, self.task.loss_scale()
        calls, graphs = compiler.calls, compiler.graphs
        self.job.step(arm)
        with compiler.arm(arm), watch or nullcontext():
            gc.disable()
            try:
                self.ranks.line_up()
                start = time.perf_counter()
                loss = self.task.step(batches)
                self.ranks.synchronize()
                elapsed = time.perf_counter() - start
            finally:
                gc.enable()
        lockstep.check_reduced(self.task.model)
        updates = lockstep.count_updates(self.task.model, getattr(self.task, "optimizer", None))
        sample = Sample(
            ms=1000 * elapsed,
            loss=None if loss is None else loss.item(),
            compiled_calls=compiler.calls - calls,
            new_graphs=compiler.graphs - graphs,
            skipped=self.task.loss_scale() < scale,
            decoded=self.task.decoded(),
            why_recompiled=compiler.why_recompiled() if compiler.graphs > graphs else None,
            updates=lockstep.checksum(updates),
        )
        samples = self.ranks.gather(sample)
        if len({sample.updates for sample in samples}) > 1:
            raise lockstep.different_updates(self.ranks.gather(updates))
        return samples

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
        # CUDA graphs are recorded on the second run and replayed from the third.
        least = max(steps, 3 if uses_cuda_graphs(self.compiler.settings, self.ranks.device) else 1)
        most = len(rounds) + least + _MOST_EXTRA_WARMUPS
        while len(rounds) < least or (_compiled_anew(rounds[-1]) and len(rounds) < most):
            rounds.append(self._round(arm))
        if _compiled_anew(rounds[-1]):
            samples = [sample for step in rounds[-1] for sample in step]
            raise InvalidRun(f"the model recompiles on every step; {why_recompiled(samples)}")
        steady = _seconds(rounds[-1])
        return sum(max(0.0, _seconds(samples) - steady) for samples in rounds if _compiled_anew(samples))

    def _round(self, arm: str) -> list[list[Sample]]:
        config = self.workload.config
        watched = arm == "eager"  # dynamo would trace the hooks
        return [
            self.time(arm, self.next_batches(length), self._watching() if watched else None)
            for length in config.lengths
        ]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Looks for what FSDP cannot bear, in a step whose time does not count."""
        model = self.task.model
        # Only the first step, or its first two tokens: on hundreds of ranks the comparisons take seconds.
        passes = 2 if self.workload.config.task == "generate" else math.inf
        compared = lockstep.in_lockstep(model, self.ranks, passes) if self._first else nullcontext()
        self._first = False
        with watching_views(model, self.job.saw_written_view), compared:
            yield


def why_recompiled(samples: list[Sample]) -> str:
    return next(sample.why_recompiled for sample in samples if sample.why_recompiled)


def _compiled_anew(steps: list[list[Sample]]) -> bool:
    return any(sample.new_graphs for samples in steps for sample in samples)


def _seconds(steps: list[list[Sample]]) -> float:
    return sum(max(sample.ms for sample in samples) for samples in steps) / 1000
