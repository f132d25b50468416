"""Judges one pair of setups, figure by figure. docs/gates.md states these rules."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from distbench.results.gates.pairing import Pair, differences, other_hardware, other_work
from distbench.results.record import Result
from distbench.results.setups import Setup, arm_figure, short_key
from distbench.results.stats import LAUNCH_NOISE, launch_ratio, launches_needed, median_error

IMPROVED, UNCHANGED, REGRESSED = "improved", "unchanged", "regressed"
INCONCLUSIVE, NOT_COMPARABLE = "inconclusive", "not comparable"
MISSING, FAILED, ADDED, STILL_FAILING = "missing", "failed", "only in NEW", "still failing"
WORST_FIRST = (
    MISSING,
    FAILED,
    REGRESSED,
    NOT_COMPARABLE,
    INCONCLUSIVE,
    STILL_FAILING,
    IMPROVED,
    UNCHANGED,
    ADDED,
)
ASPECTS = ("speed", "memory", "compile_time", "graph_breaks", "accuracy")
_ARMS = ("eager", "compiled")
_LEAST_COMPILE_CHANGE_S = 1.0
_MOST_ADVISED_REPEATS = 30


@dataclass(frozen=True)
class Rules:
    """All shares: 0.05 is 5%."""

    speed_tolerance: float = 0.05
    memory_tolerance: float = 0.02
    compile_tolerance: float = 0.25
    noise: float = LAUNCH_NOISE
    across: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    aspect: str
    figure: str
    verdict: str
    base: Any = None
    new: Any = None
    unit: str | None = None
    change: float | None = None  # new over base, less one
    interval: tuple[float, float] | None = None  # of the change, 95%
    note: str | None = None
    gates: bool = True  # whether it counts towards the exit code


@dataclass
class Judgement:
    pair: Pair
    verdict: str
    findings: list[Finding] = field(default_factory=list)
    config_differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    environment_differences: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def on(self, aspect: str) -> str | None:
        """None if neither side has measured it."""
        return worst(finding.verdict for finding in self.findings if finding.aspect == aspect)


def worst(verdicts: Iterable[str]) -> str | None:
    return min(verdicts, key=WORST_FIRST.index, default=None)


def judge(pair: Pair, rules: Rules) -> Judgement:
    base, new = pair.base, pair.new
    if new is None:
        return Judgement(pair, MISSING)
    if base is None:
        return Judgement(pair, FAILED if new.failed else ADDED)

    findings = list(_figures(base, new, rules)) if base.good and new.good else []
    findings += [*_graph_breaks(base, new), *_accuracy(base, new)]
    if keys := other_hardware(base, new, rules.across):
        findings = [_refused(f, keys) if f.aspect in ("speed", "compile_time") else f for f in findings]
    verdicts = [STILL_FAILING] if new.failed and new.status == base.status else []
    if keys := other_work(base, new, rules.across):
        findings = [_refused(finding, keys) for finding in findings]
        verdicts = [FAILED if new.failed else NOT_COMPARABLE]
    verdict = worst([*verdicts, *(finding.verdict for finding in findings if finding.gates)])
    return Judgement(
        pair,
        verdict or NOT_COMPARABLE,
        findings,
        differences(base.settings, new.settings),
        differences(base.environment, new.environment) if base.environment and new.environment else {},
    )


def _refused(finding: Finding, keys: list[str]) -> Finding:
    names = [short_key(key).replace("model.parameters", "model") for key in keys]
    note = f"they differ in {', '.join(keys)}; to judge them all the same, add --across {','.join(names)}"
    return replace(finding, verdict=NOT_COMPARABLE, change=None, interval=None, note=note, gates=True)


def _figures(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    speeds = {arm: _arm_speed(base, new, arm, rules) for arm in _ARMS}
    yield from filter(None, speeds.values())
    if speeds["eager"] and speeds["compiled"] and speeds["compiled"].verdict == INCONCLUSIVE:
        yield from _lost_speedup(base, new, speeds["eager"], rules)
    for arm in _ARMS:
        for key, figure, unit in (
            ("ttft_ms", "time to first token", "ms"),
            ("decode_tokens_per_s", "decoding", "tokens/s"),
        ):
            blank = Finding("speed", f"{arm} {figure}", "", unit=unit)
            if found := _timed(blank, base, new, arm_figure(arm, key), rules.speed_tolerance, rules.noise):
                yield found
    for arm in _ARMS:
        yield from _memory(base, new, arm, rules)
    yield from _compile_time(base, new, rules)


def _arm_speed(base: Setup, new: Setup, arm: str, rules: Rules) -> Finding | None:
    tolerance = rules.speed_tolerance
    steps = [getattr(result, arm) for result in (*base.good, *new.good) if getattr(result, arm)]
    noise = max([rules.noise, *(median_error(figures.samples_ms) for figures in steps)])
    if len({figures.tokens_per_step for figures in steps} - {None}) > 1:
        # Steps of different sizes compare only by their rate.
        blank = Finding("speed", f"{arm} throughput", "", unit="tokens/s")
        return _timed(blank, base, new, arm_figure(arm, "tokens_per_s"), tolerance, noise)
    blank = Finding("speed", f"{arm} median step", "", unit="ms")
    typical = _timed(blank, base, new, arm_figure(arm, "step_ms"), tolerance, noise)
    if not typical or typical.verdict != INCONCLUSIVE or min(len(base.good), len(new.good)) < 2:
        return typical
    if len({len(figures.samples_ms) for figures in steps}) > 1:
        return typical  # the fastest of more steps is faster

    # A busy machine only ever adds time, so the fastest step is steadier than the median. It cannot
    # see a fault that spares some steps, so it decides only where the median leans the same way.
    def fastest(result: Result) -> float | None:
        return min(getattr(getattr(result, arm), "samples_ms", ()), default=None)

    best = _timed(replace(blank, figure=f"{arm} fastest step"), base, new, fastest, tolerance, noise)
    assert typical.change is not None
    if best and best.verdict == _side_of(1 + typical.change, tolerance):
        return replace(best, note=f"the median step changed by {typical.change:+.1%}, within its noise")
    return typical


def _side_of(cost: float, tolerance: float) -> str:
    return REGRESSED if cost > 1 + tolerance else IMPROVED if cost < 1 / (1 + tolerance) else UNCHANGED


def _lost_speedup(base: Setup, new: Setup, eager: Finding, rules: Rules) -> Iterator[Finding]:
    """Both arms of a launch meet the same machine, so their ratio shows a fault that noise hides."""
    intervals = [result.speedup_ci for result in (*base.good, *new.good) if result.speedup_ci]
    noise = max([rules.noise, *((high - low) / (high + low) / 2 for low, high in intervals if low > 0)])
    blank = Finding("speed", "speed-up over eager", "", unit="x")
    found = _timed(blank, base, new, lambda result: result.speedup, rules.speed_tolerance, noise)
    if found and found.verdict == REGRESSED and eager.verdict != IMPROVED:
        yield found


def _timed(
    blank: Finding,
    base: Setup,
    new: Setup,
    read: Callable[[Result], float | None],
    tolerance: float,
    noise: float,
) -> Finding | None:
    before, after = ([value for value in setup.values(read) if value > 0] for setup in (base, new))
    if not before or not after:
        return _one_sided(blank, before, after)
    if sorted(before) == sorted(after) and _starts(base) == _starts(new):
        same = median(before)
        return replace(blank, verdict=UNCHANGED, base=same, new=same, change=0.0, note="the same launches")

    ratio = launch_ratio(before, after, noise)
    cost, least, most = ratio.value, ratio.low, ratio.high
    if blank.unit in ("tokens/s", "x"):  # more is better
        cost, least, most = 1 / cost, 1 / most, 1 / least
    verdict, note = _side_of(cost, tolerance), None
    if not {REGRESSED: least > 1, IMPROVED: most < 1, UNCHANGED: most <= 1 + tolerance}[verdict]:
        # A change must be told from none. No change must be told from one as large as the tolerance.
        gap = tolerance if verdict == UNCHANGED else max(cost, 1 / cost) - 1
        verdict, note = INCONCLUSIVE, _advice(ratio.noise, ratio.assumed, gap, min(len(before), len(after)))
    return replace(
        blank,
        verdict=verdict,
        base=ratio.base,
        new=ratio.new,
        change=ratio.value - 1,
        interval=(ratio.low - 1, ratio.high - 1),
        note=note,
    )


def _starts(setup: Setup) -> set[str | None]:
    return {result.started for result in setup.good}


def _advice(noise: float, assumed: bool, gap: float, launches: int) -> str:
    if assumed:
        return (
            f"too few launches to measure the noise between them, so {noise:.0%} is assumed; "
            "run both sides with repeats=5"
        )
    needed = max(launches_needed(noise, max(gap, 1e-3)), launches + 1)
    if needed > _MOST_ADVISED_REPEATS:
        return (
            f"launches differ by {noise:.1%}, so it would take over {_MOST_ADVISED_REPEATS} repeats; "
            "use a quieter machine, more steps or a wider tolerance"
        )
    return f"launches differ by {noise:.1%}; repeats={needed} on both sides should settle it"


def _one_sided(blank: Finding, before: list[float], after: list[float]) -> Finding | None:
    """A figure that NEW has lost leaves the question open. One that only NEW has cannot have worsened."""
    if not before and not after:
        return None
    return replace(
        blank,
        verdict=NOT_COMPARABLE,
        base=median(before) if before else None,
        new=median(after) if after else None,
        note=f"{'NEW' if before else 'BASE'} has not measured it",
        gates=bool(before) or blank.aspect == "speed",
    )


def _memory(base: Setup, new: Setup, arm: str, rules: Rules) -> Iterator[Finding]:
    blank = Finding("memory", f"{arm} peak memory", "", unit="bytes")
    before, after = (setup.values(arm_figure(arm, "peak_memory_bytes")) for setup in (base, new))
    if not before or not after:
        yield from filter(None, [_one_sided(blank, before, after)])
        return
    # Bytes are counted and not timed, so one launch is enough. Repeats still show if the peak wanders.
    ratio = median(after) / median(before)
    verdict, note = _side_of(ratio, rules.memory_tolerance), None
    if verdict != UNCHANGED and min(after) <= max(before) and min(before) <= max(after):
        spread = launch_ratio(before, after, 0.0)
        if spread.low <= 1 <= spread.high:
            verdict = INCONCLUSIVE
            note = _advice(spread.noise, False, abs(ratio - 1), min(len(before), len(after)))
    yield replace(blank, verdict=verdict, base=median(before), new=median(after), change=ratio - 1, note=note)


def _compile_time(base: Setup, new: Setup, rules: Rules) -> Iterator[Finding]:
    def cache_use(result: Result) -> tuple[bool, bool] | None:
        seen = result.compile
        return (bool(seen.cache_hits), bool(seen.cache_misses)) if seen and seen.seconds else None

    before, after = ({use for result in s.good if (use := cache_use(result))} for s in (base, new))
    shared = min(before & after, default=None)  # launches without hits sort first, and say most

    def seconds(result: Result) -> float | None:
        return result.compile.seconds if result.compile and shared in (None, cache_use(result)) else None

    blank = Finding("compile_time", "compile time", "", unit="s")
    found = _timed(blank, base, new, seconds, rules.compile_tolerance, 2 * rules.noise)
    if not found:
        return
    if before and after and shared is None:
        note = "they found different things in the compile cache; run both with compile.cache=cold"
        found = replace(found, verdict=NOT_COMPARABLE, change=None, interval=None, note=note)
    elif (
        before
        and after
        and found.verdict != UNCHANGED
        and abs(found.new - found.base) < _LEAST_COMPILE_CHANGE_S
    ):
        found = replace(found, verdict=UNCHANGED, note="they are less than a second apart")
    # With a warm cache nobody asked about compile time, so doubt about it does not hold the gate up.
    asked = new.settings.get("compile.cache") == "cold"
    yield replace(found, gates=asked or found.verdict not in (INCONCLUSIVE, NOT_COMPARABLE))


def _graph_breaks(base: Setup, new: Setup) -> Iterator[Finding]:
    before, after = base.graph_breaks, new.graph_breaks
    blank = Finding("graph_breaks", "graph breaks", "", before, after)
    if before is None or after is None:
        if base.good and new.good and before != after:
            note = f"{'BASE' if before is None else 'NEW'} has not counted them"
            yield replace(blank, verdict=NOT_COMPARABLE, note=note, gates=after is None)
        return
    old, now = (
        {
            reason
            for each in s.launches
            if (c := each.result.compile)
            for reason in c.graph_break_reasons or ()
        }
        for s in (base, new)
    )
    fresh = f"new: {'; '.join(sorted(now - old)[:3])}" if now - old else None
    verdict = REGRESSED if after > before else IMPROVED if after < before else UNCHANGED
    yield replace(blank, verdict=verdict, note=fresh)


def _accuracy(base: Setup, new: Setup) -> Iterator[Finding]:
    blank = Finding("accuracy", "status", "", base.status, new.status)
    scopes = [setup.worst.accuracy and setup.worst.accuracy.scope for setup in (base, new)]
    if new.failed:
        verdict = UNCHANGED if base.status == new.status != "running" else REGRESSED
        yield replace(blank, verdict=verdict, note=new.cause)
    elif new.status == "unchecked":
        if base.status in ("pass", "fail_accuracy", "eager_two_runs_differ"):
            yield replace(
                blank, verdict=NOT_COMPARABLE, note="NEW was not checked; run it with accuracy=true"
            )
        elif base.failed:
            yield replace(blank, verdict=IMPROVED, note="it runs now, but its accuracy was not checked")
    elif base.status == "unchecked":
        yield replace(blank, verdict=NOT_COMPARABLE, note="BASE was not checked", gates=False)
    else:
        note = "NEW was checked on fewer layers" if scopes == ["full", "reduced"] else None
        yield replace(blank, verdict=IMPROVED if base.failed else UNCHANGED, note=note)
