"""Traces steps after the timed ones: one of each arm for profile=true, and a few for the findings."""

import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile, record_function

from distbench.config.schema import FOREIGN, CompileConfig
from distbench.data.batches import Batch
from distbench.measure.steps import Stepper, without_collector
from distbench.measure.trace import has_kernels, read_events, read_step
from distbench.parallel.state import State
from distbench.results.record import StepProfile
from distbench.runtime.attempts import attempt


@dataclass(frozen=True)
class Traced:
    """One step of one arm."""

    by_rank: list[StepProfile]
    saw_device: bool  # the profiler may be denied a GPU's kernels, and has none of MPS

    @property
    def slowest(self) -> StepProfile:
        """All ranks end together. The one that holds the others up is the one that waits least."""
        return max(self.by_rank, key=own_ms)


def own_ms(step: StepProfile) -> float:
    return step.step_ms - step.exposed_communication_ms


def profile_arms(stepper: Stepper, collective_bytes: dict[str, int], folder: Path) -> dict[str, Traced]:
    """Writes this rank's trace of one more step of each arm into the folder."""
    arms = stepper.workload.config.arms
    profiler = _trace(stepper, arms, stepper.next_batches())
    folder.mkdir(parents=True, exist_ok=True)  # another node may not see rank 0's folder
    own = _read(profiler, folder / f"trace-rank{stepper.ranks.rank}.json", stepper, arms, collective_bytes)
    return _gathered(own, stepper)


def trace_again(stepper: Stepper, arm: str, step: int) -> Traced:
    """Traces a step on batches that have run before, and leaves no file and no mark on the model.

    Raises Setback on every rank if any cannot store or read its trace.
    """
    with _without_learning(stepper):
        profiler = _trace(stepper, [arm], stepper.workload.step_batches(step))
    own = attempt(lambda: _read(profiler, None, stepper, [arm], {}), stepper.ranks)
    return _gathered(own, stepper)[arm]


@contextmanager
def _without_learning(stepper: Stepper) -> Iterator[None]:
    """The final loss and the check must not depend on how many steps were traced."""
    task, device = stepper.task, stepper.ranks.device
    groups = task.optimizer.param_groups if task.optimizer else []
    state, rates = State(task.model, stepper.workload.strategy), [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = 0.0
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    state.restore()


def _trace(stepper: Stepper, arms: Sequence[str], batches: list[Batch]) -> Any:
    ranks = stepper.ranks

    @contextmanager
    def mark(part: str) -> Iterator[None]:
        with record_function(f"distbench:{part}"):
            yield
            ranks.synchronize()  # or the part's kernels would be charged to the next

    with quiet_profiler() as profiler:
        for name in arms:
            with stepper.harness.arm(name), without_collector():
                ranks.barrier()
                with record_function(f"distbench:{name}"):
                    stepper.task.step(batches, mark)
    return profiler


def _read(
    profiler: Any,
    keep_as: Path | None,
    stepper: Stepper,
    arms: Sequence[str],
    collective_bytes: dict[str, int],
) -> dict[str, Traced]:
    """This rank's step of each arm."""
    # Not in the user's folder: the profiler writes the path into the JSON as it is, quotes and all.
    with tempfile.TemporaryDirectory(prefix="distbench-trace-") as scratch:
        path = Path(scratch) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = read_events(path)
        if keep_as:
            shutil.copyfile(path, keep_as)
    on_cpu = stepper.ranks.device.type == "cpu"
    saw_device, traced = on_cpu or has_kernels(events), {}
    for name in arms:
        step = read_step(events, name, stepper.ranks.rank, collective_bytes)
        hidden = name == "compiled" and hides_products(stepper.compiler.settings, on_cpu)
        traced[name] = Traced([step if saw_device and not hidden else replace(step, parts_ms={})], saw_device)
    return traced


def hides_products(settings: CompileConfig, on_cpu: bool) -> bool:
    """Whether compiled code multiplies matrices where the profiler cannot tell that from other work."""
    generated = settings.cpp_wrapper or settings.decompose_mm or settings.mode.startswith("max-autotune")
    return settings.name in FOREIGN or bool(on_cpu and settings.name == "inductor" and generated)


def _gathered(own: dict[str, Traced], stepper: Stepper) -> dict[str, Traced]:
    everyone = stepper.ranks.gather(own)
    return {
        name: Traced(
            [each[name].by_rank[0] for each in everyone], all(each[name].saw_device for each in everyone)
        )
        for name in own
    }


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Kineto and the allocator write to the descriptor itself, from every rank."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextmanager
def quiet_profiler(**options: Any) -> Iterator[Any]:
    with muted_stderr(), profile(**options) as profiler:
        yield profiler
