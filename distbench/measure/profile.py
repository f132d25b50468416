"""Traces one step of each arm, and says where its time goes."""

import json
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import profile, record_function

from distbench.measure.steps import Stepper
from distbench.results.record import StepProfile

Event = dict[str, Any]  # of the Chrome trace format; times are microseconds
Span = tuple[float, float]
_PARTS = ("forward", "backward", "optimizer")


def profile_arms(
    stepper: Stepper, collective_bytes: dict[str, int], folder: Path
) -> Iterator[tuple[str, StepProfile]]:
    """Writes this rank's trace into the folder, and yields each arm's profile in turn."""
    ranks, arms = stepper.ranks, stepper.workload.config.arms

    @contextmanager
    def mark(part: str) -> Iterator[None]:
        with record_function(f"distbench:{part}"):
            yield
            ranks.synchronize()  # or the part's kernels would be charged to the next

    batches = stepper.next_batches()
    with quiet_profiler() as profiler:
        for name in arms:
            with stepper.harness.arm(name):
                ranks.barrier()
                with record_function(f"distbench:{name}"):
                    stepper.task.step(batches, mark)
    folder.mkdir(parents=True, exist_ok=True)  # another node may not see rank 0's folder
    path = folder / f"trace-rank{ranks.rank}.json"
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_text(errors="replace"), strict=False)
    events = [event for event in trace["traceEvents"] if event.get("ph") == "X"]
    for name in arms:
        by_rank = ranks.gather(_read_step(events, name, ranks.rank, collective_bytes))
        # All ranks end together. The one that holds the others up is the one that waits least.
        yield name, max(by_rank, key=lambda step: step.step_ms - step.exposed_communication_ms)


def _read_step(events: list[Event], arm: str, rank: int, collective_bytes: dict[str, int]) -> StepProfile:
    [(start, end)] = _marked(events, arm)
    inside = [event for event in events if start <= event["ts"] <= end]
    forward, backward, optimizer = (covered(_marked(inside, part)) / 1000 or None for part in _PARTS)
    if kernels := [event for event in inside if event.get("cat") == "kernel"]:
        collectives = [event for event in kernels if "nccl" in event["name"].lower()]
        compute = [event for event in kernels if "nccl" not in event["name"].lower()]
    else:
        collectives = [event for event in inside if event["name"].startswith(("gloo:", "shared_memory:"))]
        # gloo's own threads copy and add too, which is part of communicating.
        own_thread = next(event["tid"] for event in inside if event["name"] == f"distbench:{arm}")
        compute = [event for event in inside if event["tid"] == own_thread and _computes(event["name"])]
        copying = _spans(event for event in collectives if event["name"].startswith("shared_memory:"))
        compute = [event for event in compute if not any(a <= event["ts"] <= b for a, b in copying)]
    exposed = covered(_spans(collectives + compute, end)) - covered(_spans(compute, end))
    return StepProfile(
        slowest_rank=rank,
        step_ms=(end - start) / 1000,
        forward_ms=forward or 0.0,
        backward_ms=backward,
        optimizer_ms=optimizer,
        exposed_communication_ms=exposed / 1000,
        communicated_bytes=sum(collective_bytes.values()),
        collective_bytes=collective_bytes,
    )


def _computes(name: str) -> bool:
    return name.startswith(("aten::", "## Call CompiledFxGraph"))


def _marked(events: list[Event], label: str) -> list[Span]:
    # On a GPU each mark stands a second time, as a gpu_user_annotation.
    return _spans(
        e for e in events if e["name"] == f"distbench:{label}" and e.get("cat") == "user_annotation"
    )


def _spans(events: Iterable[Event], latest: float = float("inf")) -> list[Span]:
    return [(event["ts"], min(event["ts"] + event["dur"], latest)) for event in events]


def covered(spans: list[Span]) -> float:
    """The length of the union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


@contextmanager
def _muted_stderr() -> Iterator[None]:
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
    with _muted_stderr(), profile(**options) as profiler:
        yield profiler
