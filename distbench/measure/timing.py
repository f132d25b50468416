"""Times the arms in alternation, and turns the samples into throughput."""

import math
import time
from statistics import fmean, median

from distbench.errors import InvalidRun
from distbench.measure.steps import Sample, Stepper
from distbench.results.record import Arm, Result
from distbench.results.stats import speedup_interval

_SAVE_EVERY_S = 2.0


def time_arms(stepper: Stepper, flops_by_length: dict[int, int | None]) -> None:
    """Fills the result as it goes, so that a run that dies keeps the steps that it timed."""
    workload, job = stepper.workload, stepper.job
    config, result = workload.config, job.result
    tokens: list[int | None] = []
    flops: list[int | None] = []
    saved = time.monotonic()
    try:
        for step in range(config.steps):
            length = workload.config.lengths[step % len(workload.config.lengths)]
            batches = stepper.next_batches(length)
            # The order flips each time, so neither arm always follows the other.
            order = config.arms if step % 2 == 0 else config.arms[::-1]
            samples = {arm: stepper.time(arm, batches) for arm in order}
            counts = [workload.batches.count_tokens(batch, length) for batch in batches]
            tokens.append(_total(stepper.ranks.gather(_total(counts))))
            flops.append(flops_by_length[length])
            for name, arm in result.arms().items():
                _add(arm, samples[name])
            _refuse_recompiles(result, samples.get("compiled", []))
            job.progress(step + 1, config.steps)
            if time.monotonic() - saved > _SAVE_EVERY_S:
                _summarise(stepper, tokens, flops)
                job.save()
                saved = time.monotonic()
    finally:
        _summarise(stepper, tokens, flops)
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


def _refuse_recompiles(result: Result, samples: list[Sample]) -> None:
    if result.compile and (graphs := max(sample.new_graphs for sample in samples)):
        result.compile.recompiles += graphs
        raise InvalidRun(
            f"{graphs} graph(s) were compiled inside a timed step; TORCH_LOGS=recompiles shows why"
        )


def _summarise(stepper: Stepper, tokens: list[int | None], flops: list[int | None]) -> None:
    config, result = stepper.workload.config, stepper.job.result
    for arm in result.arms().values():
        if not arm.samples_ms:
            continue
        arm.step_ms = median(arm.samples_ms)
        arm.sequences_per_s = (
            1000 * config.batch_size * config.grad_accum * stepper.ranks.world_size / arm.step_ms
        )
        arm.tokens_per_step, arm.tokens_per_s = _per_step_and_second(tokens, arm.samples_ms)
        arm.flops_per_step, flops_per_s = _per_step_and_second(flops, arm.samples_ms)
        arm.mfu = flops_per_s / result.peak.flops_per_s if flops_per_s and result.peak else None
        for figures in arm.ranks:
            figures.step_ms = median(figures.samples_ms)


def _per_step_and_second(
    work: list[int | None], samples_ms: list[float]
) -> tuple[float | None, float | None]:
    """The rate is that of the median step. If all steps are alike, it is their work over step_ms."""
    known = [amount for amount in work if amount]
    if len(known) != len(samples_ms):
        return None, None
    per_step = known[0] if len(set(known)) == 1 else fmean(known)
    return per_step, 1000 / median(ms / amount for ms, amount in zip(samples_ms, known, strict=True))
