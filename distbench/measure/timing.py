"""Times the arms in alternation, and turns the samples into throughput."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from distbench.config.schema import MAX_STEPS, Config
from distbench.errors import InvalidRun
from distbench.measure.flops import StepCount
from distbench.measure.steps import Sample, Stepper, why_recompiled
from distbench.results.record import Arm, CudaGraphs, DataFacts, Peak
from distbench.results.stats import speedup_interval
from distbench.workload.tasks.task import total

_PERCENTILES = (50, 90, 99)
GPU_SECONDS = 2.0  # for each arm, since a few short steps show little but jitter and the clock ramping up
_QUIET_CYCLES = 2
MOST_SETTLING_PAIRS = 60
_FEWER_RECORDINGS = "use compile.mode=default or max-autotune-no-cudagraphs"


@dataclass(frozen=True)
class TimedStep:
    """One timed step of one arm, on all ranks together."""

    ms_by_rank: list[float]
    loss: float | None
    compiled_calls: int
    new_graphs: int
    skipped: bool
    num_tokens: int | None
    num_sequences: int
    flops: int | None
    token_ms: list[list[float]]  # each rank's, if the step generated tokens
    retries_by_rank: list[int | None]
    captures: int  # of CUDA graphs
    replays: int
    positions: int | None = None  # with the padding, if the step ran on examples
    labelled: int | None = None
    grad_norm: float | None = None


def least_seconds(config: Config) -> float:
    if config.min_seconds is None:
        return GPU_SECONDS if config.device != "cpu" else 0
    return config.min_seconds


def time_steps(stepper: Stepper, counts: Mapping[int, StepCount | None]) -> Iterator[dict[str, TimedStep]]:
    """Yields each step of all arms as soon as it is timed, so that a run that dies keeps those it has."""
    config, ms = stepper.workload.config, defaultdict[str, float](float)
    if stepper.uses_cuda_graphs:
        _settle(stepper)
    if stepper.workload.batches.examples:  # they differ in length, so every setup must time the same ones
        stepper.drawn = 0
    step, planned, sharing = 0, config.steps, stepper.workload.strategy.mesh.ranks_a_batch
    while step < planned:
        length, samples = _pair(stepper, step)
        timed = {arm: _over_ranks(samples[arm], counts[length], sharing) for arm in config.arms}
        yield timed
        if "compiled" in timed and (graphs := timed["compiled"].new_graphs):
            cause = why_recompiled(samples["compiled"])
            raise InvalidRun(f"{graphs} graph(s) were compiled inside a timed step; {cause}")
        if "compiled" in timed and (graphs := timed["compiled"].captures):
            raise InvalidRun(
                f"{graphs} CUDA graph(s) were recorded inside a timed step, since addresses moved; "
                f"raise warmup, or {_FEWER_RECORDINGS}"
            )
        step += 1
        for arm, each in timed.items():
            ms[arm] += max(each.ms_by_rank)
        # All ranks have the same samples, so they agree on going on.
        if step == planned and min(ms.values()) < 1000 * least_seconds(config):
            planned = min(MAX_STEPS, step + _cycle(config) - step % _cycle(config))
        stepper.harness.progress.count(step, planned)


def _cycle(config: Config) -> int:
    """The pairs after which each length has been run in each order."""
    return math.lcm(2, len(config.lengths))


def _pair(stepper: Stepper, step: int) -> tuple[int, dict[str, list[Sample]]]:
    """Runs one step of each arm on one batch. Returns its length, and the samples."""
    config = stepper.workload.config
    length = config.lengths[step % len(config.lengths)]
    batches = stepper.next_batches(length)
    # The order flips each time, so neither arm always follows the other.
    order = config.arms if step % 2 == 0 else config.arms[::-1]
    return length, {arm: stepper.time(arm, batches, length) for arm in order}


def _settle(stepper: Stepper) -> None:
    """Runs untimed pairs until no CUDA graph is recorded any more. Alternating moves addresses anew."""
    config, quiet = stepper.workload.config, 0
    for step in range(MOST_SETTLING_PAIRS + config.warmup):
        captured = any(sample.captures for sample in _pair(stepper, step)[1]["compiled"])
        quiet = 0 if captured else quiet + 1
        settled = quiet >= max(_QUIET_CYCLES * _cycle(config), config.warmup)
        if settled and (step + 1) % _cycle(config) == 0:  # the timed pairs then go on in the same pattern
            return
    raise InvalidRun(
        f"CUDA graphs were still being recorded after {step + 1} untimed steps, since addresses keep "
        f"moving; {_FEWER_RECORDINGS}"
    )


def _over_ranks(samples: list[Sample], count: StepCount | None, sharing: int) -> TimedStep:
    """`sharing` neighbours take one batch, which counts once."""
    losses = [sample.loss for sample in samples if sample.loss is not None]
    work = [sample.work for sample in samples[::sharing]]
    return TimedStep(
        ms_by_rank=[sample.ms for sample in samples],
        loss=sum(losses) / len(losses) if losses else None,
        compiled_calls=min(sample.compiled_calls for sample in samples),
        new_graphs=max(sample.new_graphs for sample in samples),
        skipped=any(sample.skipped for sample in samples),
        num_tokens=total([own.num_tokens for own in work]),
        num_sequences=sum(own.num_sequences for own in work),
        flops=count.flops_of(work) if count else None,
        token_ms=[own.token_ms for own in work if own.token_ms],
        retries_by_rank=[sample.alloc_retries for sample in samples],
        captures=max(sample.captures for sample in samples),
        replays=min(sample.replays for sample in samples),
        positions=total([own.fill.positions if own.fill else None for own in work]),
        labelled=total([own.fill.labelled if own.fill else None for own in work]),
        grad_norm=samples[0].grad_norm,
    )


def summarise(
    arms: dict[str, Arm], steps: Sequence[dict[str, TimedStep]], peak: Peak | None
) -> tuple[Arm, Arm | None]:
    """Returns the eager and the compiled arm anew, with all the figures that follow from these steps."""
    timed = {name: _with_times(arm, [step[name] for step in steps], peak) for name, arm in arms.items()}
    return timed["eager"], timed.get("compiled")


def _with_times(arm: Arm, steps: Sequence[TimedStep], peak: Peak | None) -> Arm:
    if not steps:
        return arm
    arm = replace(arm, samples_ms=[max(step.ms_by_rank) for step in steps], losses=[s.loss for s in steps])
    norms = [step.grad_norm for step in steps if step.grad_norm is not None]
    arm.grad_norms = [norm if math.isfinite(norm) else None for norm in norms]  # as when fp16 overflows
    by_rank = zip(arm.ranks, *(step.ms_by_rank for step in steps), strict=True)
    arm.ranks = [replace(figures, samples_ms=own, step_ms=median(own)) for figures, *own in by_rank]
    for figures, *retries in zip(arm.ranks, *(step.retries_by_rank for step in steps), strict=True):
        figures.alloc_retries = total(retries)
    counted = [figures.alloc_retries for figures in arm.ranks if figures.alloc_retries is not None]
    arm.alloc_retries = max(counted, default=None)
    arm.compiled_calls = sum(step.compiled_calls for step in steps)
    arm.skipped_steps = sum(step.skipped for step in steps)
    arm.step_ms = median(arm.samples_ms)
    arm.sequences_per_s = 1000 * steps[0].num_sequences / arm.step_ms
    num_tokens, flops = [step.num_tokens for step in steps], [step.flops for step in steps]
    arm.tokens_per_step, arm.tokens_per_s = _per_step_and_second(num_tokens, arm.samples_ms)
    arm.flops_per_step, flops_per_s = _per_step_and_second(flops, arm.samples_ms)
    if steps[0].positions:
        arm.tokens_per_s, arm.sequences_per_s, flops_per_s = (
            _ragged_rate(work, steps, arm.samples_ms)
            for work in (num_tokens, [step.num_sequences for step in steps], flops)
        )
    arm.mfu = flops_per_s / peak.flops_per_s if flops_per_s and peak else None
    if steps[0].token_ms:
        _add_latencies(arm, steps)
    return arm


def _ragged_rate(
    work: Sequence[int | None], steps: Sequence[TimedStep], samples_ms: list[float]
) -> float | None:
    """The mean work in the median time. A step costs what its shape does, however full its rows are.

    The median of the steps' own rates would miss the few long examples that hold many of the tokens.
    """
    positions = [step.positions for step in steps]
    positions_per_s, amount = _per_step_and_second(positions, samples_ms)[1], total([*work])
    return positions_per_s * amount / (total(positions) or 1) if positions_per_s and amount else None


def with_shares(facts: DataFacts, steps: Sequence[dict[str, TimedStep]]) -> DataFacts:
    """With the shares of padding and of labelled tokens in these steps."""
    eager = [step["eager"] for step in steps]
    positions, tokens = total([step.positions for step in eager]), total([step.num_tokens for step in eager])
    if not positions or not tokens:
        return facts
    labelled = total([step.labelled for step in eager]) or 0
    return replace(facts, padding_share=1 - tokens / positions, labelled_share=labelled / tokens)


def _add_latencies(arm: Arm, steps: Sequence[TimedStep]) -> None:
    arm.ttft_ms = median(max(own[0] for own in step.token_ms) for step in steps)
    gaps = np.concatenate([np.diff(own) for step in steps for own in step.token_ms])
    rates = [
        1000 * after_first / max(own[-1] - own[0] for own in step.token_ms)
        for step in steps
        if (after_first := (step.num_tokens or 0) - step.num_sequences)
    ]
    arm.decode_tokens_per_s = median(rates) if rates else None
    arm.token_latency_ms = (
        {f"p{p}": float(np.percentile(gaps, p)) for p in _PERCENTILES} if len(gaps) else None
    )


def count_cuda_graphs(stepper: Stepper, steps: Sequence[dict[str, TimedStep]]) -> CudaGraphs:
    """Those of the rank that skipped most."""
    own = stepper.compiler.cuda_graphs.observe(replays=sum(step["compiled"].replays for step in steps))
    return max(stepper.ranks.gather(own), key=lambda seen: (seen.skips, seen.recordings))


def compare_times(arms: dict[str, Arm]) -> tuple[float | None, list[float] | None]:
    """Returns the speed-up and its interval. Raises InvalidRun if an arm's steps were not ordinary ones."""
    for name, arm in arms.items():
        if not all(loss is None or math.isfinite(loss) for loss in arm.losses):
            raise InvalidRun(
                f"the loss is not finite in the {name} arm, and such steps take a different time"
            )
        if 2 * (arm.skipped_steps or 0) >= len(arm.samples_ms):
            raise InvalidRun(f"the loss scaler dropped {arm.skipped_steps} of the {name} arm's updates")
    if "compiled" not in arms:
        return None, None
    eager, compiled = arms["eager"].samples_ms, arms["compiled"].samples_ms
    return median(eager) / median(compiled), speedup_interval(eager, compiled)


def _per_step_and_second(
    work: list[int | None], samples_ms: list[float]
) -> tuple[float | None, float | None]:
    """The rate is that of the median step. If all steps are alike, it is their work over step_ms."""
    known = [amount for amount in work if amount]
    if len(known) != len(samples_ms):
        return None, None
    per_step = known[0] if len(set(known)) == 1 else fmean(known)
    return per_step, 1000 / median(ms / amount for ms, amount in zip(samples_ms, known, strict=True))
