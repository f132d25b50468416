"""The FLOPs of a step, which MFU holds against the peak."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from distbench.data.batches import Batch
from distbench.measure.counting import OpCounter, Traffic
from distbench.measure.expert_load import expert_load, recording_choices
from distbench.measure.steps import Stepper
from distbench.results.record import ExpertLoad
from distbench.workload.tasks.task import Work


@dataclass(frozen=True)
class StepCount:
    flops: int | None  # of all ranks
    traffic: Traffic  # of one rank
    notes: list[str]  # where the kernels or the mathematics differ from that count
    attention_kernels: list[str]
    # Where steps differ in their real tokens: the FLOPs of a token, and of a query with a key.
    prices: tuple[float, float] | None = None
    expert_load: ExpertLoad | None = None

    def flops_of(self, work: list[Work]) -> int | None:
        """Those of another step of the same length, from each rank's work in it."""
        if not all(own.complete for own in work):  # they were counted on a complete step
            return None
        if not self.prices:
            return self.flops
        tokens, pairs = (
            sum(own.num_tokens or 0 for own in work),
            sum(own.fill.pairs for own in work if own.fill),
        )
        return round(self.prices[0] * tokens + self.prices[1] * pairs)


def count_step(stepper: Stepper, length: int) -> StepCount:
    """Counts one eager step."""
    counter = OpCounter(stepper.task.model, stepper.workload.strategy.mesh)
    batches = stepper.next_batches(length)
    with stepper.harness.arm("eager"), recording_choices(stepper.task.model) as choices:
        stepper.task.step(batches, counter.watch)
    return replace(
        _sum_up(counter, stepper, batches, length), expert_load=expert_load(choices, stepper.workload)
    )


def _traffic_of_a_rank(by_rank: list[Traffic]) -> Traffic:
    """The most that any has. Of an all-to-all it is their mean, since a router makes it uneven by chance."""
    sizes = {
        key: [own[key] for own in by_rank] for key in dict.fromkeys(key for own in by_rank for key in own)
    }
    return Counter(
        {key: round(fmean(each)) if "all_to_all" in key else max(each) for key, each in sizes.items()}
    )


def _sum_up(counter: OpCounter, stepper: Stepper, batches: list[Batch], length: int) -> StepCount:
    traffic = _traffic_of_a_rank(stepper.ranks.gather(counter.traffic))
    work = stepper.task.work(batches, length)
    own = (
        counter.flops if work.complete else 0,
        counter.flops_with_all_experts,
        counter.flops_within_windows,
    )
    by_rank = stepper.ranks.gather(
        (*own, counter.experts.found, counter.windows.found, counter.attention_kernels)
    )
    counted, all_experts, within_windows, mixtures, windows, kernels = zip(*by_rank, strict=True)
    attention = sorted(set().union(*kernels))
    if not all(counted):
        return StepCount(None, traffic, [], attention)
    if stepper.workload.batches.ragged and not work.fill:
        unknown = "FLOPs and MFU are unknown, since generation's count would include the prompts' padding"
        return StepCount(None, traffic, [unknown], attention)
    flops, notes, prices = sum(counted), [], None
    step = f"a step of length {length}" if len(stepper.workload.config.lengths) > 1 else "a step"
    if sum(all_experts) > flops:
        chosen = " or ".join(f"{top_k} of {experts}" for top_k, experts in sorted(set().union(*mixtures)))
        notes.append(
            f"FLOPs and MFU count only the active experts, {chosen} a token, but the model runs all on every "
            f"token: it executes {sum(all_experts):,} FLOPs {step}, {sum(all_experts) / flops:.2f}x the count"
        )
    sizes = sorted(set().union(*windows))
    window = " to ".join(f"{size:,}" for size in sorted({*sizes[:1], *sizes[-1:]}))
    if stepper.workload.batches.ragged and work.fill:
        of_tokens, of_pairs = map(fmean, zip(*stepper.ranks.gather(counter.flops_by_kind()), strict=True))
        positions = work.fill.positions / stepper.workload.strategy.mesh.ranks_a_batch
        prices = of_tokens / positions, of_pairs / (positions * length)
        # A dense mask of packed examples looks like a window.
        if sizes and ("cu_seqlens" not in batches[0] or sum(within_windows) == flops):
            notes.append(
                f"FLOPs and MFU count attention within each example as if it had no window of {window}"
            )
    elif sum(within_windows) < flops:
        notes.append(
            f"FLOPs and MFU count attention as if it had no mask; a window of {window} needs "
            f"{sum(within_windows):,} FLOPs {step}, {sum(within_windows) / flops:.1%} of the count"
        )
    return StepCount(flops, traffic, notes, attention, prices)
