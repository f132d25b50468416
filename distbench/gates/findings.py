"""The verdicts, and how a figure that is noisy from launch to launch earns one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from distbench.results.setups import Read, Setup
from distbench.results.stats import LAUNCH_NOISE, launch_ratio, launches_needed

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
    interval: tuple[float, float] | None = None  # of the change
    confidence: float = 0.95
    note: str | None = None
    gates: bool = True  # whether it counts towards the exit code


def worst(verdicts: Iterable[str]) -> str | None:
    return min(verdicts, key=WORST_FIRST.index, default=None)


def side_of(cost: float, tolerance: float) -> str:
    return REGRESSED if cost > 1 + tolerance else IMPROVED if cost < 1 / (1 + tolerance) else UNCHANGED


def judge_launches(
    blank: Finding, base: Setup, new: Setup, read: Read, tolerance: float, noise: float
) -> Finding | None:
    """Fills `blank` in. `noise` stands in where there are too few launches to measure it."""
    before, after = ([value for value in setup.values(read) if value > 0] for setup in (base, new))
    if not before or not after:
        return one_sided(blank, before, after)
    if sorted(before) == sorted(after) and _starts(base) == _starts(new):
        same = median(before)
        return replace(blank, verdict=UNCHANGED, base=same, new=same, change=0.0, note="the same launches")

    ratio = launch_ratio(before, after, noise, blank.confidence)
    cost, least, most = ratio.value, ratio.low, ratio.high
    if blank.unit in ("tokens/s", "sequences/s", "x"):  # more is better
        cost, least, most = 1 / cost, 1 / most, 1 / least
    verdict, note = side_of(cost, tolerance), None
    if not {REGRESSED: least > 1, IMPROVED: most < 1, UNCHANGED: most <= 1 + tolerance}[verdict]:
        # A change must be told from none. No change must be told from one as large as the tolerance.
        gap = tolerance if verdict == UNCHANGED else max(cost, 1 / cost) - 1
        verdict, note = (
            INCONCLUSIVE,
            advise_repeats(ratio.noise, ratio.assumed, gap, min(len(before), len(after))),
        )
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


def advise_repeats(noise: float, assumed: bool, gap: float, launches: int) -> str:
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


def one_sided(blank: Finding, before: list[float], after: list[float]) -> Finding | None:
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
