"""The FLOPs of a step, which MFU holds against the peak."""

from dataclasses import dataclass
from statistics import fmean

from distbench.measure.counting import OpCounter
from distbench.measure.steps import Stepper
from distbench.workload.tasks.task import Work


@dataclass(frozen=True)
class StepCount:
    flops: int | None  # of all ranks
    collective_bytes: dict[str, int]  # of this rank
    notes: list[str]  # where the kernels or the mathematics differ from that count
    attention_kernels: list[str]
    # Where steps differ in their real tokens: the FLOPs of a token, and of a query with a key.
    prices: tuple[float, float] | None = None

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
    counter = OpCounter(stepper.task.model)
    batches = stepper.next_batches(length)
    with stepper.harness.arm("eager"):
        stepper.task.step(batches, counter.watch)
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
        return StepCount(None, dict(counter.collective_bytes), [], attention)
    if stepper.workload.batches.ragged and not work.fill:
        unknown = "FLOPs and MFU are unknown, since generation's count would include the prompts' padding"
        return StepCount(None, dict(counter.collective_bytes), [unknown], attention)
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
        prices = of_tokens / work.fill.positions, of_pairs / (work.fill.positions * length)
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
    return StepCount(flops, dict(counter.collective_bytes), notes, attention, prices)
