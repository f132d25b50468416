"""Holds every launch of each setup against the rows of an expected file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from distbench.errors import EXIT_FAILED, EXIT_GOOD, EXIT_INCONCLUSIVE
from distbench.gates.columns import COUNTS, FIGURES, RATIOS, UPSTREAM_STATUSES, VARIANTS
from distbench.gates.expected import Expected
from distbench.gates.matching import Match, match_rows
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.setups import Setup, failure_cause
from distbench.results.upstream import FINISHED, worst_first

PASS, EXPECTED_FAILURE, IMPROVED, UNLISTED = "pass", "expected failure", "improved", "no row"
FAIL, MISSING, INCONCLUSIVE = "FAIL", "MISSING", "inconclusive"
EXIT_CODES = {  # the worst first
    MISSING: EXIT_FAILED,
    FAIL: EXIT_FAILED,
    INCONCLUSIVE: EXIT_INCONCLUSIVE,
    IMPROVED: EXIT_GOOD,
    EXPECTED_FAILURE: EXIT_GOOD,
    UNLISTED: EXIT_GOOD,
    PASS: EXIT_GOOD,
}
ACCIDENTS = ("killed", "timeout", "running")  # they may say more about the machine than about the model
_ANY_FAILURE = "a failure"  # what the harness means by a speed-up of 0
_COMPRESSION_TOLERANCE = 0.05  # the harness's own

Reasons = Iterator[tuple[str, str]]  # a verdict, and its reason


@dataclass(frozen=True)
class Outcome:
    verdict: str
    name: str
    details: list[str]


def check(expected: Expected, labels: dict[Setup, str], tolerance: float) -> list[Outcome]:
    outcomes, listed = [], set()
    explained: set[Setup] = set()  # named as the reason why a row has no result
    for match in match_rows(expected, labels):
        row = match.row
        variant = " ".join([row.name, *(row.values[c] for c in VARIANTS if c in row.values)])
        if not match.setups:
            outcomes.append(_unmet(match, variant))
            explained.update(match.others)
        for setup in sorted(match.setups, key=labels.__getitem__):
            listed.add(setup)
            found = list(_hold(row.values, setup, tolerance, expected.columns))
            verdict = min((verdict for verdict, _ in found), key=list(EXIT_CODES).index)
            name = variant if labels[setup] == row.name else f"{variant} (by {labels[setup]})"
            outcomes.append(Outcome(verdict, name, [detail for _, detail in found]))
    for setup in sorted(labels.keys() - listed, key=labels.__getitem__):
        results = setup.results
        failures = [
            f"{_share(status, results)}, and no row expects it ({_cause(status, results)})"
            for status in worst_first(results)
            if status not in GOOD_STATUSES
        ]
        if failures:
            outcomes.append(Outcome(FAIL, labels[setup], failures))
        elif setup not in explained:
            outcomes.append(Outcome(UNLISTED, labels[setup], worst_first(results)))
    return outcomes


def expected_failure(wanted: dict[str, Any]) -> str | None:
    """The status that a row expects, unless it expects a good run."""
    word = wanted.get("accuracy")
    if word is None:
        return _ANY_FAILURE if wanted.get("speedup") == 0 else None
    return None if word in (*GOOD_STATUSES, "pass_due_to_skip") else UPSTREAM_STATUSES.get(word, word)


def _unmet(match: Match, name: str) -> Outcome:
    details = [f"no result for line {match.row.line}"]
    nearest = min(match.others.values(), key=lambda each: (len(each), sorted(each.values())), default={})
    if nearest:
        details.append(f"the nearest has {' and '.join(nearest.values())}")
    # A file with a `dev` column may serve several machines, and this one cannot speak for the others.
    elsewhere = list(nearest) == ["dev"] and "dev" in match.row.values
    return Outcome(INCONCLUSIVE if elsewhere else MISSING, name, details)


def _hold(wanted: dict[str, Any], setup: Setup, tolerance: float, columns: Sequence[str]) -> Reasons:
    results = setup.results
    failure = expected_failure(wanted)
    yield from _statuses(wanted, results, "accuracy" in columns)

    # The harness writes counts of 0 for a run that crashed, and one that compiles nothing has none.
    expects_crash = failure is not None and failure not in FINISHED
    finished = [result for result in results if result.status in FINISHED]
    for column in COUNTS:
        placeholder = wanted.get(column) == 0 and (expects_crash or wanted.get("backend") == "none")
        if column in wanted and finished and not placeholder:
            yield from _softened(_count(column, finished, wanted[column]), expects_crash)

    # A wrong or unfinished run may well be a fast one, so its times and memory count for nothing.
    if setup.failed:
        return
    yield from _softened(_ratios(wanted, setup, tolerance), failure is not None)
    if any(wanted.get(column) for column in RATIOS):
        batch = setup.settings.get("batch_size")
        if wanted.get("batch_size", batch) != batch:
            yield PASS, f"batch size {batch}, where the row has {wanted['batch_size']}"
        if setup.settings.get("size") == "tiny":
            yield PASS, "size=tiny"
    for column in FIGURES:
        if column in columns and column not in wanted:
            yield PASS, f"no {column} expected"


def _softened(findings: Reasons, soften: bool) -> Reasons:
    """A run that misses a limit must not fare worse than the failure that its row would pass."""
    for verdict, detail in findings:
        if soften and verdict == FAIL:
            yield INCONCLUSIVE, f"{detail}: it does better than its row's failure, but misses this limit"
        else:
            yield verdict, detail


def _statuses(wanted: dict[str, Any], results: Sequence[Result], has_accuracy: bool) -> Reasons:
    word, failure = wanted.get("accuracy"), expected_failure(wanted)
    statuses = worst_first(results)
    for status in statuses:
        share = _share(status, results)
        if status not in GOOD_STATUSES:
            if all(_fails_as_expected(result, failure) for result in results if result.status == status):
                yield EXPECTED_FAILURE, share
            elif status == failure or failure == _ANY_FAILURE:
                yield FAIL, f"{share}, an accident that no row expects ({_cause(status, results)})"
            else:
                yield FAIL, f"{share}, expected {word or 'a good run'} ({_cause(status, results)})"
        elif status == "unchecked" and has_accuracy and results[0].recording and word == "pass":
            yield FAIL, "a recorded job is never checked; expect `unchecked`"
        elif status == "unchecked" and has_accuracy and not results[0].recording:
            verdict = FAIL if word == "pass" else INCONCLUSIVE
            yield verdict, "accuracy was not checked; run it with accuracy=true"
        elif status != statuses[0]:
            continue  # a good repeat does not speak for a setup that has a worse one
        elif failure:
            yield IMPROVED, f"status {status}, expected {word or failure}"
        else:
            reduced = any(result.accuracy and result.accuracy.scope == "reduced" for result in results)
            yield PASS, f"accuracy {status}" + (" on fewer layers" if reduced else "")


def _fails_as_expected(result: Result, failure: str | None) -> bool:
    if failure == _ANY_FAILURE:
        return result.status not in ACCIDENTS
    # A row may expect a rank to crash, but never that the whole job is cancelled or has not ended.
    cancelled = result.status == "killed" and (result.error is None or result.error.rank is None)
    return result.status == failure and result.status != "running" and not cancelled


def _share(status: str, results: Sequence[Result]) -> str:
    count = sum(result.status == status for result in results)
    return f"{status} in {count} of {len(results)} launches" if len(results) > 1 else status


def _cause(status: str, results: Sequence[Result]) -> str:
    return min(failure_cause(result) for result in results if result.status == status)


def _count(column: str, results: Sequence[Result], most: int) -> Reasons:
    figure = column.replace("_", " ")
    counts = [getattr(result.compile, column) for result in results if result.compile]
    if counts:
        count = max(counts)
        verdict = FAIL if count > most else IMPROVED if count < most else PASS
        yield verdict, f"{figure} {count}" + ("" if count == most else f", expected {most}")
    if len(counts) < len(results):
        yield INCONCLUSIVE, f"{figure} were not counted{' in every launch' * bool(counts)}, expected {most}"


def _ratios(wanted: dict[str, Any], setup: Setup, tolerance: float) -> Reasons:
    """Speed is noisy, so repeats give their mean and its interval. Memory is not, so the worst counts."""
    for column, figure in zip(RATIOS, ("speed-up", "compression ratio"), strict=True):
        if not (target := wanted.get(column)):
            continue
        values = setup.values(attrgetter(column))
        if column == "speedup" and setup.speedup:
            yield _ratio(figure, setup.speedup, setup.speedup_interval, target, tolerance)
        elif values:
            yield _ratio(figure, min(values), None, target, _COMPRESSION_TOLERANCE)
        if len(values) < len(setup.launches):
            where = " in every launch" if values else ""
            yield INCONCLUSIVE, f"{figure} was not measured{where}, expected {target:g}"


def _ratio(
    figure: str, value: float, interval: Sequence[float] | None, target: float, tolerance: float
) -> tuple[str, str]:
    low, high = interval if interval and interval[0] <= value <= interval[1] else (value, value)
    spread = f" (95%: {low:.3f} to {high:.3f})" if low < high else ""
    detail = f"{figure} {value:.3f}{spread}, expected {target:g}"
    least = target * (1 - tolerance) * (1 - 1e-6)  # a file holds seven digits
    if value >= least:
        return IMPROVED if value > target * (1 + tolerance) and low > target else PASS, detail
    if high >= least:
        return INCONCLUSIVE, f"{detail}: too low, but within its noise; add steps or repeats"
    return FAIL, f"{detail}, at least {least:.3f}"
