"""Judges speed. The median step decides where it can; steadier figures help where the machine is busy."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, geometric_mean, median

from distbench.config.keys import Role
from distbench.gates.findings import (
    IMPROVED,
    INCONCLUSIVE,
    NOT_COMPARABLE,
    REGRESSED,
    UNCHANGED,
    Finding,
    Rules,
    judge_launches,
    side_of,
)
from distbench.gates.work import HARDWARE, changed_settings, step_tokens
from distbench.results.health import stalled_steps
from distbench.results.record import Result
from distbench.results.setups import ARMS, Setup, arm_figure

# Each further look at the same launches is a further chance of a false alarm, so it must be surer.
_SECOND_LOOK = 0.99
_LEAST_MEAN_CHANGE = 0.10  # the mean is noisier than the median, since each disturbed step moves it
_RATES = {"tokens/s": "tokens_per_s", "sequences/s": "sequences_per_s"}
_OF_GENERATION = (("ttft_ms", "first token", "ms"), ("decode_tokens_per_s", "decoding", "tokens/s"))


def judge_speed(base: Setup, new: Setup, rules: Rules, noise: float) -> Iterator[Finding]:
    tolerance = rules.speed_tolerance
    eager, compiled = (_step(base, new, arm, tolerance, noise) for arm in ARMS)
    yield from filter(None, (eager, compiled))
    for arm, typical in zip(ARMS, (eager, compiled), strict=True):
        if typical and typical.change is not None:
            yield from _slow_steps(base, new, arm, typical, tolerance)
    if eager and compiled and compiled.verdict == INCONCLUSIVE and eager.verdict != IMPROVED:
        yield from _lost_speedup(base, new, rules)
    for arm in ARMS:
        for key, figure, unit in _OF_GENERATION:
            blank = Finding("speed", f"{arm} {figure}", "", unit=unit, confidence=_SECOND_LOOK)
            if found := judge_launches(blank, base, new, arm_figure(arm, key), tolerance, noise):
                yield found


def _step(base: Setup, new: Setup, arm: str, tolerance: float, noise: float) -> Finding | None:
    arms = [getattr(result, arm) for result in (*base.good, *new.good)]
    tokens = step_tokens(base, new, arm)
    changed = changed_settings(base, new)
    if None in tokens and any(key in changed for key in Role.STEP_LENGTH.keys):
        note = "the sequences differ in length, and their tokens were not counted"
        return Finding("speed", f"{arm} throughput", NOT_COMPARABLE, note=note)
    if len(tokens - {None}) > 1 or (None in tokens and any(key in changed for key in Role.STEP_SIZE.keys)):
        # Steps of different sizes compare only by their rate.
        unit = "sequences/s" if None in tokens else "tokens/s"
        blank = Finding("speed", f"{arm} throughput", "", unit=unit)
        return judge_launches(blank, base, new, arm_figure(arm, _RATES[unit]), tolerance, noise)
    blank = Finding("speed", f"{arm} median step", "", unit="ms")
    typical = judge_launches(blank, base, new, arm_figure(arm, "step_ms"), tolerance, noise)
    if not typical or typical.change is None or typical.verdict == UNCHANGED:
        return typical
    counts = _step_counts(base, new, arm)
    if len(counts) > 1 or 0 in counts:
        return typical  # the fastest of more steps is faster, so only equal numbers of them compare

    rates = _machine_rates(base, new)
    drift = rates[0] / rates[1] if rates else 1.0  # how much longer the machine took under NEW

    def fastest(result: Result) -> float:
        """A busy machine only ever adds time, so this is steadier than the median."""
        scale = result.peak.flops_per_s / rates[0] if rates and result.peak else 1.0
        return min(getattr(result, arm).samples_ms) * scale

    blank = replace(blank, figure=f"{arm} fastest step", confidence=_SECOND_LOOK)
    steady = judge_launches(blank, base, new, fastest, tolerance, noise)
    assert steady and steady.change is not None
    if typical.verdict != INCONCLUSIVE:
        if side_of(drift, tolerance) != typical.verdict or steady.verdict == typical.verdict:
            return typical
        note = (
            f"the machine's own matmul rate changed by {1 / drift - 1:+.0%}, which may explain it; "
            "launch BASE and NEW in turns to tell its load from their libraries"
        )
        return replace(typical, verdict=INCONCLUSIVE, note=note)

    # Scaling would hide a slower matmul, and the fastest step a fault that spares some steps. So the
    # unscaled figures must lean the same way.
    leanings = [(1 + steady.change) * drift, *([1 + typical.change] if steady.verdict == UNCHANGED else [])]
    if len(arms) < 4 or any(side_of(cost, tolerance) != steady.verdict for cost in leanings):
        return typical
    scaled = "; it is scaled by each launch's matmul rate" if rates else ""
    return replace(steady, note=f"it decides because the median step is too noisy{scaled}")


def _step_counts(base: Setup, new: Setup, arm: str) -> set[int]:
    return {len(getattr(getattr(result, arm), "samples_ms", ())) for result in (*base.good, *new.good)}


def _slow_steps(base: Setup, new: Setup, arm: str, typical: Finding, tolerance: float) -> Iterator[Finding]:
    """The median ignores up to half of the steps, which a job pays for all the same. The mean shows them."""
    counts = _step_counts(base, new, arm)
    if min(counts) < 3:
        return
    rate = _RATES.get(str(typical.unit))

    def unevenness(result: Result, dropped: int = int(len(counts) > 1)) -> float:
        """One slow step weighs more among fewer steps, so it is dropped where their numbers differ."""
        samples = sorted(getattr(result, arm).samples_ms)
        return fmean(samples[: len(samples) - dropped]) / median(samples)

    def mean(result: Result) -> float:
        figures = getattr(result, arm)
        if rate:
            return (getattr(figures, rate) or 0) / unevenness(result)
        return median(figures.samples_ms) * unevenness(result)

    before, after = base.median(mean), new.median(mean)
    if not before or not after:
        return
    # The middle launch must show it, so that a disturbed launch or two raise no alarm.
    slower = (before / after if rate else after / before) > 1 + max(_LEAST_MEAN_CHANGE, tolerance)
    stalls = sorted(filter(None, (stalled_steps(getattr(result, arm)) for result in new.good)))
    if not slower and not stalls:
        return
    share = f"{len(stalls)} of NEW's {len(new.good)}"
    note = f"in {share} launch(es), steps stalled: {stalls[-1]}" if stalls else None

    # One step of a launch may be chance, so without repeats the noise is what the slowest one adds.
    noise = max(unevenness(result, 0) / unevenness(result, 1) - 1 for result in (*base.good, *new.good))
    figure = f"{arm} mean {'throughput' if rate else 'step'}"
    blank = Finding("speed", figure, "", unit=typical.unit, confidence=_SECOND_LOOK)
    found = judge_launches(blank, base, new, mean, tolerance, noise)
    uneven = judge_launches(replace(blank, unit=None), base, new, unevenness, tolerance, noise)
    assert found and uneven
    if slower and found.verdict == uneven.verdict == REGRESSED:
        yield replace(found, note=note or "some steps are slower, which the median does not show")
    elif slower and typical.verdict in (UNCHANGED, IMPROVED):
        doubt = "some steps are slower, which a busy machine may explain; run both sides with more repeats"
        yield replace(found, verdict=INCONCLUSIVE, note=note or doubt)
    elif note:
        yield replace(found, verdict=INCONCLUSIVE, note=note, gates=False)


def _machine_rates(base: Setup, new: Setup) -> tuple[float, float] | None:
    """On a CPU each launch measures a bare matrix product, which shows how fast the machine was just then."""
    # Other ranks or another precision have another rate on the same idle machine.
    if any(base.facts.get(key) != new.facts.get(key) for key in ("world_size", "precision", *HARDWARE)):
        return None
    before, after = base.values(_measured_rate), new.values(_measured_rate)
    if len(before + after) < len(base.good + new.good):
        return None
    return geometric_mean(before), geometric_mean(after)


def _measured_rate(result: Result) -> float | None:
    peak = result.peak
    return peak.flops_per_s if peak and peak.source == "measured" and peak.flops_per_s > 0 else None


def _lost_speedup(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    """Both arms of a launch meet the same machine, so their ratio shows a fault that noise hides."""
    intervals = [result.speedup_ci for result in (*base.good, *new.good) if result.speedup_ci]
    noise = max([rules.noise, *((high - low) / (high + low) / 2 for low, high in intervals if low > 0)])
    blank = Finding("speed", "speed-up over eager", "", unit="x", confidence=_SECOND_LOOK)
    found = judge_launches(blank, base, new, lambda result: result.speedup, rules.speed_tolerance, noise)
    if found and found.verdict == REGRESSED:
        yield found
