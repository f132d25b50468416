"""Judges speed. The median step decides where it can; steadier figures help where the machine is busy."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean

from distbench.results.gates.findings import (
    IMPROVED,
    INCONCLUSIVE,
    REGRESSED,
    UNCHANGED,
    Finding,
    Rules,
    judge_launches,
    side_of,
)
from distbench.results.record import Result
from distbench.results.setups import ARMS, Setup, arm_figure
from distbench.results.stats import disturbance

# Each further look at the same launches is a further chance of a false alarm, so it must be surer.
_SECOND_LOOK = 0.99
_OF_GENERATION = (("ttft_ms", "first token", "ms"), ("decode_tokens_per_s", "decoding", "tokens/s"))


def assumed_noise(base: Setup, new: Setup, rules: Rules) -> float:
    """Launches differ by at least as much as their own steps were disturbed."""
    arms = (arm for result in (*base.good, *new.good) for arm in result.arms().values())
    return max([rules.noise, *(disturbance(arm.samples_ms) for arm in arms)])


def judge_speed(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    tolerance, noise = rules.speed_tolerance, assumed_noise(base, new, rules)
    eager, compiled = (_step(base, new, arm, tolerance, noise) for arm in ARMS)
    yield from filter(None, (eager, compiled))
    if eager and compiled and compiled.verdict == INCONCLUSIVE and eager.verdict != IMPROVED:
        yield from _lost_speedup(base, new, rules)
    for arm in ARMS:
        for key, figure, unit in _OF_GENERATION:
            blank = Finding("speed", f"{arm} {figure}", "", unit=unit, confidence=_SECOND_LOOK)
            if found := judge_launches(blank, base, new, arm_figure(arm, key), tolerance, noise):
                yield found


def _step(base: Setup, new: Setup, arm: str, tolerance: float, noise: float) -> Finding | None:
    arms = [getattr(result, arm) for result in (*base.good, *new.good)]
    if len({figures.tokens_per_step for figures in arms if figures} - {None}) > 1:
        # Steps of different sizes compare only by their rate.
        blank = Finding("speed", f"{arm} throughput", "", unit="tokens/s")
        return judge_launches(blank, base, new, arm_figure(arm, "tokens_per_s"), tolerance, noise)
    blank = Finding("speed", f"{arm} median step", "", unit="ms")
    typical = judge_launches(blank, base, new, arm_figure(arm, "step_ms"), tolerance, noise)
    # The fastest of more steps is faster, so only equal numbers of them compare.
    counts = {len(figures.samples_ms) if figures else 0 for figures in arms}
    if (
        not typical
        or typical.change is None
        or typical.verdict == UNCHANGED
        or len(counts) > 1
        or 0 in counts
    ):
        return typical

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


def _machine_rates(base: Setup, new: Setup) -> tuple[float, float] | None:
    """On a CPU each launch measures a bare matrix product, which shows how fast the machine was just then."""
    peaks = [[result.peak for result in setup.good] for setup in (base, new)]
    if not all(
        peak and peak.source == "measured" and peak.flops_per_s > 0 for side in peaks for peak in side
    ):
        return None
    # Other ranks or another precision have another rate on the same idle machine.
    if any(
        base.facts.get(key) != new.facts.get(key) for key in ("world_size", "precision", "devices", "threads")
    ):
        return None
    before, after = (geometric_mean(peak.flops_per_s for peak in side if peak) for side in peaks)
    return before, after


def _lost_speedup(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    """Both arms of a launch meet the same machine, so their ratio shows a fault that noise hides."""
    intervals = [result.speedup_ci for result in (*base.good, *new.good) if result.speedup_ci]
    noise = max([rules.noise, *((high - low) / (high + low) / 2 for low, high in intervals if low > 0)])
    blank = Finding("speed", "speed-up over eager", "", unit="x", confidence=_SECOND_LOOK)
    found = judge_launches(blank, base, new, lambda result: result.speedup, rules.speed_tolerance, noise)
    if found and found.verdict == REGRESSED:
        yield found
