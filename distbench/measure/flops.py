"""The FLOPs of a step, which MFU holds against the peak."""

from dataclasses import dataclass

from distbench.measure.counting import OpCounter
from distbench.measure.steps import Stepper


@dataclass(frozen=True)
class StepCount:
    flops: int | None  # of all ranks
    collective_bytes: dict[str, int]  # of this rank
    notes: list[str]  # where the kernels or the mathematics differ from that count
    attention_kernels: list[str]


def count_step(stepper: Stepper, length: int) -> StepCount:
    """Counts one eager step."""
    counter = OpCounter(stepper.task.model)
    batches = stepper.next_batches(length)
    with stepper.harness.arm("eager"):
        stepper.task.step(batches, counter.watch)
    whole = stepper.task.work(batches, length).complete
    own = (counter.flops if whole else 0, counter.flops_with_all_experts, counter.flops_within_windows)
    by_rank = stepper.ranks.gather(
        (*own, counter.experts.found, counter.windows.found, counter.attention_kernels)
    )
    counted, all_experts, within_windows, mixtures, windows, kernels = zip(*by_rank, strict=True)
    attention = sorted(set().union(*kernels))
    if not all(counted):
        return StepCount(None, dict(counter.collective_bytes), [], attention)
    flops, notes = sum(counted), []
    step = f"a step of length {length}" if len(stepper.workload.config.lengths) > 1 else "a step"
    if sum(all_experts) > flops:
        chosen = " or ".join(f"{top_k} of {experts}" for top_k, experts in sorted(set().union(*mixtures)))
        notes.append(
            f"FLOPs and MFU count only the active experts, {chosen} a token, but the model runs all on every "
            f"token: it executes {sum(all_experts):,} FLOPs {step}, {sum(all_experts) / flops:.2f}x the count"
        )
    if sum(within_windows) < flops:
        sizes = sorted(set().union(*windows))
        window = f"{sizes[0]:,}" if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,}"
        notes.append(
            f"FLOPs and MFU count attention as if it had no mask; a window of {window} needs "
            f"{sum(within_windows):,} FLOPs {step}, {sum(within_windows) / flops:.1%} of the count"
        )
    return StepCount(flops, dict(counter.collective_bytes), notes, attention)
