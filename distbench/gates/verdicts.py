"""Judges the pairs of setups of `compare`, figure by figure. docs/gates.md states these rules."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from distbench.common.meter import counting
from distbench.config.keys import is_among, short_key
from distbench.errors import EXIT_FAILED, EXIT_GOOD, EXIT_INCONCLUSIVE, unknown
from distbench.gates.findings import (
    ADDED,
    FAILED,
    IMPROVED,
    INCONCLUSIVE,
    MISSING,
    NOT_COMPARABLE,
    REGRESSED,
    STILL_FAILING,
    UNCHANGED,
    WORST_FIRST,
    Finding,
    Rules,
    advise_repeats,
    judge_launches,
    one_sided,
    side_of,
    worst,
)
from distbench.gates.growth import Growth, explain_growth, new_bottlenecks
from distbench.gates.losses import judge_losses
from distbench.gates.pairing import Pair, pair_setups
from distbench.gates.speed import judge_speed
from distbench.gates.statuses import judge_statuses
from distbench.gates.work import (
    FOUND,
    differences,
    is_job_and_benchmark,
    judge_work,
    other_hardware,
    other_work,
    setting_differences,
    why_not_comparable,
)
from distbench.results.launches import Launch
from distbench.results.record import Bottleneck, Result
from distbench.results.setups import ARMS, Setup, arm_figure, group_launches
from distbench.results.stats import assumed_noise, launch_ratio

ASPECTS = ("speed", "memory", "compile_time", "graph_breaks", "accuracy")
_LEAST_COMPILE_CHANGE_S = 1.0
_LEAST_PEAK_OUTLIER = 0.10  # over the highest of BASE


@dataclass
class Judgement:
    pair: Pair
    verdict: str
    findings: list[Finding] = field(default_factory=list)
    config_differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    environment_differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    growth: list[Growth] = field(default_factory=list)
    bottlenecks: list[tuple[Bottleneck, int]] = field(default_factory=list)  # only NEW's, with their launches

    def on(self, aspect: str) -> str | None:
        """None if neither side has measured it."""
        return worst(finding.verdict for finding in self.findings if finding.aspect == aspect)


def compare(base: Sequence[Launch], new: Sequence[Launch], rules: Rules) -> list[Judgement]:
    """Judges each pair of setups. The worst comes last, where a terminal leaves it in sight."""
    sides = group_launches(base), group_launches(new)
    if rules.across:
        keys = {key for side in sides for setup in side for key in setup.facts | setup.digests} | set(FOUND)
        for name in rules.across:
            if not any(is_among(key, [name]) for key in keys):
                raise unknown("key", name, map(short_key, keys), most=10)
    pairs = pair_setups(*sides, rules.across)
    judgements = [_judge_pair(pair, rules) for pair in counting("judging pairs", pairs)]
    return sorted(judgements, key=lambda judgement: -WORST_FIRST.index(judgement.verdict))


def exit_code(judgements: Sequence[Judgement]) -> int:
    seen = {judgement.verdict for judgement in judgements}
    if seen & {MISSING, FAILED, REGRESSED}:
        return EXIT_FAILED
    # A point that fails on both sides is no news, but a comparison of nothing else has shown nothing.
    if seen & {INCONCLUSIVE, NOT_COMPARABLE} or not seen & {UNCHANGED, IMPROVED}:
        return EXIT_INCONCLUSIVE
    return EXIT_GOOD


def _judge_pair(pair: Pair, rules: Rules) -> Judgement:
    base, new = pair.base, pair.new
    if new is None:
        return Judgement(pair, MISSING)
    if base is None:
        return Judgement(pair, FAILED if new.failed else ADDED)

    findings = list(_figures(base, new, rules)) if base.good and new.good else []
    findings += [*_graph_breaks(base, new), *judge_statuses(base, new)]
    if is_job_and_benchmark(base, new):
        findings = _shared(findings, base, new)
    if keys := other_hardware(base, new, rules.across):
        findings = [_refused(f, keys) if f.aspect in ("speed", "compile_time") else f for f in findings]
    verdicts = [STILL_FAILING] if new.failed else []  # a worse failure has its finding, which outranks this
    if keys := other_work(base, new, rules.across):
        findings = [_refused(finding, keys) for finding in findings]
        verdicts = [FAILED if new.failed else NOT_COMPARABLE]
    findings += judge_work(base, new, rules.across)
    verdict = worst([*verdicts, *(finding.verdict for finding in findings if finding.gates)])
    return Judgement(
        pair,
        verdict or NOT_COMPARABLE,
        findings,
        setting_differences(base, new),
        differences(base.environment, new.environment) if base.environment and new.environment else {},
        list(explain_growth(base, new, findings, rules)),
        new_bottlenecks(base, new),
    )


def _shared(findings: list[Finding], base: Setup, new: Setup) -> list[Finding]:
    """A job has one arm and no check, so only its speed and memory meet a benchmark's, and a failure."""
    job = base if base.results[0].recording else new
    arms = tuple(name for result in job.good for name in result.arms()) or ARMS
    if base.failed or new.failed:
        return [each for each in findings if each.figure == "status"]
    return [each for each in findings if each.aspect in ("speed", "memory") and each.figure.startswith(arms)]


def _refused(finding: Finding, keys: list[str]) -> Finding:
    note = why_not_comparable(keys)
    return replace(finding, verdict=NOT_COMPARABLE, change=None, interval=None, note=note, gates=True)


def _figures(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    arms = (arm for result in (*base.good, *new.good) for arm in result.arms().values())
    noise = assumed_noise(arms, rules.noise)
    yield from judge_speed(base, new, rules, noise)
    for arm in ARMS:
        yield from _memory(base, new, arm, rules)
    yield from _compile_time(base, new, rules, noise)
    yield from judge_losses(base, new, rules.across)


def _memory(base: Setup, new: Setup, arm: str, rules: Rules) -> Iterator[Finding]:
    blank = Finding("memory", f"{arm} peak memory", "", unit="bytes")
    before, after = (setup.values(arm_figure(arm, "peak_memory_bytes")) for setup in (base, new))
    if not before or not after:
        yield from filter(None, [one_sided(blank, before, after)])
        return
    # Bytes are counted and not timed, so one launch is enough. Repeats still show if the peak wanders.
    ratio = median(after) / median(before)
    verdict, note = side_of(ratio, rules.memory_tolerance), None
    if verdict != UNCHANGED and min(after) <= max(before) and min(before) <= max(after):
        spread = launch_ratio(before, after, 0.0)
        if spread.low <= 1 <= spread.high:
            verdict = INCONCLUSIVE
            note = advise_repeats(spread.noise, False, abs(ratio - 1), min(len(before), len(after)))
    highest = max(after) / max(before) - 1
    if verdict in (UNCHANGED, IMPROVED) and highest > max(_LEAST_PEAK_OUTLIER, rules.memory_tolerance):
        verdict, note = INCONCLUSIVE, f"one launch of NEW peaked {highest:.0%} above every launch of BASE"
    yield replace(blank, verdict=verdict, base=median(before), new=median(after), change=ratio - 1, note=note)


def _compile_time(base: Setup, new: Setup, rules: Rules, noise: float) -> Iterator[Finding]:
    def cache_use(result: Result) -> tuple[bool, bool] | None:
        seen = result.compile
        return (bool(seen.cache_hits), bool(seen.cache_misses)) if seen and seen.seconds else None

    before, after = ({use for result in s.good if (use := cache_use(result))} for s in (base, new))
    shared = min(before & after, default=None)  # launches without hits sort first, and say most

    def seconds(result: Result) -> float | None:
        return result.compile.seconds if result.compile and shared in (None, cache_use(result)) else None

    blank = Finding("compile_time", "compile time", "", unit="s")
    # It is timed once a launch, and whatever slowed the eager arm may have slowed the compiler too.
    eager = [setup.median(arm_figure("eager", "step_ms")) for setup in (base, new)]
    drift = abs(math.log(eager[1] / eager[0])) if eager[0] and eager[1] else 0.0
    found = judge_launches(blank, base, new, seconds, rules.compile_tolerance, max(2 * noise, drift))
    if not found:
        return
    timed = before and after
    if timed and shared is None:
        note = "they found different things in the compile cache; run both with compile.cache=cold"
        found = replace(found, verdict=NOT_COMPARABLE, change=None, interval=None, note=note)
    elif timed and found.verdict != UNCHANGED and abs(found.new - found.base) < _LEAST_COMPILE_CHANGE_S:
        found = replace(found, verdict=UNCHANGED, interval=None, note=None)
    # With a warm cache nobody asked about compile time, so doubt about it does not hold the gate up,
    # unless it looks too long: one launch that is slower still widens the interval, and must not clear it.
    asked = new.settings.get("compile.cache") == "cold"
    too_long = (found.change or 0) > rules.compile_tolerance
    yield replace(found, gates=asked or too_long or found.verdict not in (INCONCLUSIVE, NOT_COMPARABLE))


def _graph_breaks(base: Setup, new: Setup) -> Iterator[Finding]:
    before, after = base.graph_breaks, new.graph_breaks
    blank = Finding("graph_breaks", "graph breaks", "", before, after)
    if before is None or after is None:
        if base.good and new.good and before != after:
            note = f"{'BASE' if before is None else 'NEW'} has not counted them"
            yield replace(blank, verdict=NOT_COMPARABLE, note=note, gates=after is None)
        return
    old, now = map(_break_reasons, (base, new))
    fresh = f"new: {'; '.join(sorted(now - old)[:3])}" if now - old else None
    verdict = REGRESSED if after > before else IMPROVED if after < before else UNCHANGED
    yield replace(blank, verdict=verdict, note=fresh)


def _break_reasons(setup: Setup) -> set[str]:
    return {reason for r in setup.results if r.compile for reason in r.compile.graph_break_reasons}
