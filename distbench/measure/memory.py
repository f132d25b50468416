"""The peak of tensor bytes over one step in steady state."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distbench.config.schema import FOREIGN
from distbench.measure.profile import quiet_profiler
from distbench.measure.steps import Stepper
from distbench.parallel.mesh import REPLICATE
from distbench.results.record import Arm, RankFigures
from distbench.workload.tasks.task import Mark, Task, unmarked

_MOST_PROBES = 4
_PAUSE_S = 0.01
_NEGLIGIBLE_SHARE = 0.002


@dataclass(frozen=True)
class Peaks:
    peak: int | None
    reserved: int | None = None


def measure_memory(stepper: Stepper, name: str) -> Arm:
    """Returns an arm with only its memory figures. Call it once the optimizer has its state."""
    device, batches = stepper.ranks.device, stepper.next_batches()

    def step(mark: Mark = unmarked) -> None:
        with stepper.harness.arm(name):
            stepper.task.step(batches, mark)

    gc.collect()
    foreign = name == "compiled" and stepper.compiler.settings.name in FOREIGN
    if foreign or device.type == "mps":
        usage = Peaks(None)  # such back ends work outside torch's allocator, and MPS keeps no peak
    elif device.type == "cpu":
        usage = Peaks(_cpu_peak(step, stepper))
    else:
        usage = _accelerator_usage(step, name == "compiled" and stepper.uses_cuda_graphs)
    by_rank = stepper.ranks.gather((usage, stepper.task.state_bytes()))
    worst, state = max(by_rank, key=lambda entry: entry[0].peak or 0)
    arm = Arm(peak_memory_bytes=worst.peak)
    arm.ranks = [
        RankFigures(rank, peak_memory_bytes=own.peak, reserved_memory_bytes=own.reserved)
        for rank, (own, _) in enumerate(by_rank)
    ]
    if worst.reserved is not None:
        arm.reserved_memory_bytes = max(usage.reserved or 0 for usage, _ in by_rank)
    if worst.peak is not None and not stepper.workload.strategy.settings.cpu_offload:
        arm.memory_breakdown = {**state, "other": max(0, worst.peak - sum(state.values()))}
    return arm


def compression_ratio(eager: Arm | None, compiled: Arm | None) -> float | None:
    before, after = (arm.peak_memory_bytes if arm else None for arm in (eager, compiled))
    return before / after if before and after else None


def sharding_ratio(task: Task) -> float:
    """One replica's parameters, gradients and optimizer state, over the most of them that a rank holds."""
    mesh = task.workload.strategy.mesh
    own = sum(task.state_bytes().values()), sum(task.state_bytes(without=task.copied).values())
    held, unique = zip(*mesh.ranks.gather(own), strict=True)
    return sum(unique) / mesh.size(REPLICATE) / max(held)


def _cpu_peak(step: Callable[[Mark], None], stepper: Stepper) -> int:
    """A free that the profiler misses can only raise the peak. It shows as bytes left over."""
    model, peaks = stepper.task.model, []
    # The collector sees buckets only at times, so they are counted apart.
    buckets, bucket_bytes = set[int](), stepper.workload.strategy.bucket_bytes(model)

    @contextmanager
    def find_buckets(part: str) -> Iterator[None]:
        yield
        if part == "backward" and bucket_bytes:
            buckets.update(storage_key(p.grad) for p in model.parameters() if p.grad is not None)

    for _ in range(_MOST_PROBES):
        storages = resident_storages()
        with _gloo_lets_go_first():
            rise, left_over = allocations(lambda: step(find_buckets))
        resident = sum(size for key, size in storages.items() if key not in buckets) + bucket_bytes
        peaks.append(resident + rise)
        if not any(stepper.ranks.gather(left_over > _NEGLIGIBLE_SHARE * peaks[-1])):
            break
    return min(peaks)


@contextmanager
def _gloo_lets_go_first() -> Iterator[None]:
    """A collective's buffers are freed by whichever thread drops it last, and gloo's is not profiled."""
    wait = dist.Work.wait

    def wait_and_pause(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        done = wait(work, *args, **kwargs)
        time.sleep(_PAUSE_S)
        return done

    with mock.patch.object(dist.Work, "wait", wait_and_pause):
        yield


def storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def resident_storages() -> dict[int, int]:
    """Bytes by storage of all CPU tensors that Python holds. A forgotten copy of the model would show."""
    storages = {}
    for item in gc.get_objects():
        # By exact type: subclasses are fake tensors, or wrap plain ones that this loop also meets.
        if type(item) in (Tensor, nn.Parameter) and item.device.type == "cpu":
            if item.layout == torch.strided:
                storages[storage_key(item)] = item.untyped_storage().nbytes()
            elif item.is_mkldnn:  # the packed weights of compile.freezing
                storages[id(item)] = item.numel() * item.element_size()
    return storages


def allocations(run: Callable[[], object]) -> tuple[int, int]:
    """How far `run` raises the CPU allocator's bytes, compiled code included: at its peak, and at its end."""
    with quiet_profiler(profile_memory=True) as profiler:
        run()
    return rise_of(profiler)


def rise_of(profiler: Any) -> tuple[int, int]:
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak, level


def _accelerator_usage(step: Callable[[], None], cuda_graphs: bool) -> Peaks:
    torch.accelerator.empty_cache()  # or `reserved` would count what the other arm left behind
    torch.accelerator.reset_peak_memory_stats()
    step()
    torch.accelerator.synchronize()
    peak = torch.accelerator.max_memory_allocated()
    if cuda_graphs:
        # A replayed graph works inside its private pool without asking the allocator.
        pools = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) != (0, 0)]
        peak += sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return Peaks(peak, torch.accelerator.max_memory_reserved())
