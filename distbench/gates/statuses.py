"""Judges how the launches of a pair ended, and how far they were checked. Every repeat counts."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from distbench.gates.findings import IMPROVED, INCONCLUSIVE, NOT_COMPARABLE, REGRESSED, UNCHANGED, Finding
from distbench.results.record import Result
from distbench.results.setups import Setup
from distbench.results.upstream import FINISHED

_CHECKED = ("pass", "fail_accuracy", "eager_two_runs_differ")


def judge_statuses(base: Setup, new: Setup) -> Iterator[Finding]:
    blank = Finding("accuracy", "status", "", _tally(base), _tally(new))
    before, after = _scopes(base), _scopes(new)
    lost_check = _share(after, "none") > _share(before, "none") if before and after else False
    unchecked = "NEW was not checked" if set(after) == {"none"} else "fewer of NEW's launches were checked"
    if new.failed:
        yield replace(blank, verdict=_failures(base, new), note=new.cause)
        if lost_check:
            yield Finding("accuracy", "check", NOT_COMPARABLE, note=unchecked)
    elif lost_check:
        why = (note for r in new.good if r.status == "unchecked" and r.accuracy for note in r.accuracy.notes)
        cause = min(why, default="run it with accuracy=true")
        yield replace(blank, verdict=NOT_COMPARABLE, note=f"{unchecked}: {cause}")
    elif list(base.by_status) == ["running"]:
        yield replace(blank, verdict=NOT_COMPARABLE, note="BASE has not finished")
    elif base.failed:
        note = "it runs now, but its accuracy was not checked" if "none" in after else None
        yield replace(blank, verdict=IMPROVED, note=note)
    elif set(before) != {"none"}:
        yield replace(blank, verdict=UNCHANGED)
    elif set(after) != {"none"}:
        yield replace(blank, verdict=NOT_COMPARABLE, note="BASE was not checked", gates=False)
    if "reduced" in after and _share(after, "full") < _share(before, "full"):
        # That holds the gate up only where the stronger check had found a fault, which this one may miss.
        gates = any(status in _CHECKED for status in base.failures) and not new.failed
        note = "NEW's check was weaker, since the whole reference did not fit in reference_memory"
        yield Finding(
            "accuracy", "scope of the check", NOT_COMPARABLE, "full", "reduced", note=note, gates=gates
        )


def _failures(base: Setup, new: Setup) -> str:
    """No way of failing excuses another, so each is held against how often BASE failed in that way."""
    if "running" in new.failures or (base.good and not new.good):
        return REGRESSED
    verdict = UNCHANGED
    for status, alike in new.failures.items():
        expected = Fraction(len(base.failures.get(status, ())) * len(new.launches), len(base.launches))
        if len(alike) > math.ceil(expected):
            return REGRESSED
        if len(alike) > expected:  # as 1 of 3 against 1 of 5
            verdict = INCONCLUSIVE
    return verdict


def _tally(setup: Setup) -> str:
    if len(setup.by_status) == 1:
        return setup.status
    return " + ".join(f"{len(alike)} {status}" for status, alike in reversed(setup.by_status.items()))


def _scopes(setup: Setup) -> list[str]:
    """How far each launch that ran to its end was checked."""
    return [_scope(result) for result in setup.results if result.status in FINISHED]


def _scope(result: Result) -> str:
    if result.status not in _CHECKED:
        return "none"
    return "reduced" if result.accuracy and result.accuracy.scope == "reduced" else "full"


def _share(scopes: list[str], scope: str) -> Fraction:
    return Fraction(scopes.count(scope), len(scopes) or 1)
