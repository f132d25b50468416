"""Times the arms in alternation, and turns the samples into throughput."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median

import numpy as np

from distbench.config.schema import Config
from distbench.errors import InvalidRun
from distbench.measure.steps import Sample, Stepper, why_recompiled
from distbench.results.record import Arm, Result
from distbench.results.stats import speedup_interval
from distbench.workload.tasks.infer import Decoded

_PERCENTILES = (50, 90, 99)


@dataclass
class _Work:
    """What each timed step of one arm did, on all ranks together."""

    tokens: list[int | None] = field(default_factory=list)
    flops: list[int | None] = field(default_factory=list)
    decoded: list[list[Decoded]] = field(default_factory=list)


def time_arms(stepper: Stepper, flops_by_length: dict[int, int | None]) -> None:
    """Fills the result as it goes, so that a run that dies keeps the steps that it timed."""
    workload, job = stepper.workload, stepper.job
    config, result = workload.config, job.result
    work = {name: _Work() for name in config.arms}
    job.summarise = partial(_summarise, result, config, work)  # without the stepper, which holds the model
    for step in range(config.steps):
        length = config.lengths[step % len(config.lengths)]
        batches = stepper.next_batches(length)
        # The order flips each time, so neither arm always follows the other.
        order = config.arms if step % 2 == 0 else config.arms[::-1]
        samples = {arm: stepper.time(arm, batches) for arm in order}
        counts = [workload.batches.count_tokens(batch, length) for batch in batches]
        tokens = _total(stepper.ranks.gather(_total(counts)))
        for name, arm in result.arms().items():
            _add_work(work[name], samples[name], tokens, flops_by_length[length], config)
            _add(arm, samples[name])
        _refuse_recompiles(result, samples.get("compiled", []))
        job.progress(step + 1, config.steps)
    _summarise(result, config, work)
    if len({tuple(done.tokens) for done in work.values()}) > 1:
        result.notes.append("the arms generated different numbers of tokens, so compare decode_tokens_per_s")
    for name, arm in result.arms().items():
        if not all(loss is None or math.isfinite(loss) for loss in arm.losses):
            raise InvalidRun(
                f"the loss is not finite in the {name} arm, and such steps take a different time"
            )
        if 2 * (arm.skipped_steps or 0) >= config.steps:
            raise InvalidRun(f"the loss scaler dropped {arm.skipped_steps} of the {name} arm's updates")
    if result.eager and result.compiled and result.eager.step_ms and result.compiled.step_ms:
        result.speedup = result.eager.step_ms / result.compiled.step_ms
        result.speedup_ci = speedup_interval(result.eager.samples_ms, result.compiled.samples_ms)


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def _add(arm: Arm, samples: list[Sample]) -> None:
    arm.samples_ms.append(max(sample.ms for sample in samples))
    losses = [sample.loss for sample in samples if sample.loss is not None]
    arm.losses.append(sum(losses) / len(losses) if losses else None)
    arm.compiled_calls = (arm.compiled_calls or 0) + min(sample.compiled_calls for sample in samples)
    arm.skipped_steps = (arm.skipped_steps or 0) + any(sample.skipped for sample in samples)
    for figures, sample in zip(arm.ranks, samples, strict=True):
        figures.samples_ms.append(sample.ms)


def _add_work(
    work: _Work, samples: list[Sample], tokens: int | None, flops: int | None, config: Config
) -> None:
    if decoded := [sample.decoded for sample in samples if sample.decoded]:
        work.decoded.append(decoded)
        tokens = sum(rank.tokens for rank in decoded)
        if not all(ran_to_the_end(rank, config) for rank in decoded):
            flops = None  # they were counted on a step of another length
    work.tokens.append(tokens)
    work.flops.append(flops)


def ran_to_the_end(decoded: Decoded | None, config: Config) -> bool:
    return decoded is None or len(decoded.token_ms) == config.generate.max_new_tokens


def _refuse_recompiles(result: Result, samples: list[Sample]) -> None:
    if result.compile and (graphs := max(sample.new_graphs for sample in samples)):
        result.compile.recompiles += graphs
        raise InvalidRun(f"{graphs} graph(s) were compiled inside a timed step; {why_recompiled(samples)}")


def _summarise(result: Result, config: Config, work: dict[str, _Work]) -> None:
    sequences = config.batch_size * config.grad_accum * config.generate.num_return_sequences
    for name, arm in result.arms().items():
        if not arm.samples_ms:
            continue
        arm.step_ms = median(arm.samples_ms)
        arm.sequences_per_s = 1000 * sequences * len(arm.ranks) / arm.step_ms
        arm.tokens_per_step, arm.tokens_per_s = _per_step_and_second(work[name].tokens, arm.samples_ms)
        arm.flops_per_step, flops_per_s = _per_step_and_second(work[name].flops, arm.samples_ms)
        arm.mfu = flops_per_s / result.peak.flops_per_s if flops_per_s and result.peak else None
        for figures in arm.ranks:
            figures.step_ms = median(figures.samples_ms) if figures.samples_ms else None
        if work[name].decoded:
            _summarise_latencies(arm, work[name].decoded)


def _summarise_latencies(arm: Arm, steps: list[list[Decoded]]) -> None:
    """`steps` holds each rank's record of each timed step."""
    arm.ttft_ms = median(max(rank.token_ms[0] for rank in step) for step in steps)
    gaps = np.concatenate([np.diff(rank.token_ms) for step in steps for rank in step])
    rates = []
    for step in steps:
        after_first = sum(rank.tokens - rank.sequences for rank in step)
        decode_ms = max(rank.token_ms[-1] - rank.token_ms[0] for rank in step)
        if after_first:
            rates.append(1000 * after_first / decode_ms)
    arm.decode_tokens_per_s = median(rates) if rates else None
    arm.token_latency_ms = (
        {f"p{p}": float(np.percentile(gaps, p)) for p in _PERCENTILES} if len(gaps) else None
    )


def _per_step_and_second(
    work: list[int | None], samples_ms: list[float]
) -> tuple[float | None, float | None]:
    """The rate is that of the median step. If all steps are alike, it is their work over step_ms."""
    known = [amount for amount in work if amount]
    if len(known) != len(samples_ms):
        return None, None
    per_step = known[0] if len(set(known)) == 1 else fmean(known)
    return per_step, 1000 / median(ms / amount for ms, amount in zip(samples_ms, known, strict=True))
