"""Holds setups against the rows of an expected file, and records them there."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from distbench.errors import EXIT_FAILED, EXIT_GOOD, EXIT_INCONCLUSIVE
from distbench.results.gates.expected import CPU_COLUMNS, FIGURES, UPSTREAM_STATUSES, Expected, Row
from distbench.results.setups import Setup
from distbench.results.upstream import upstream_dtype, upstream_row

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
_VARIANT_COLUMNS = CPU_COLUMNS[1:-1]
_COMPRESSION_TOLERANCE = 0.05  # the harness's own
_RAN_TO_THE_END = ("pass", "pass_due_to_skip", "unchecked", "fail_accuracy", "eager_two_runs_differ")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    name: str
    details: list[str]


def match_rows(expected: Expected, labels: dict[Setup, str]) -> list[tuple[Row, list[Setup]]]:
    """A model of ours stands in for a torchbench name only if no result has that name itself."""
    by_name: list[dict[str, list[Setup]]] = [defaultdict(list) for _ in range(4)]
    for setup, label in labels.items():
        own = {label, setup.model, setup.settings["model.name"]}
        for name in own:
            by_name[0][name].append(setup)
        for name in set(map(_fold, own)):
            by_name[1][name].append(setup)
        # A label names only what varied when it was written, so a row may spell out more or fewer keys.
        by_name[2][_fold(setup.model)].append(setup)
        if alias := setup.settings.get("model.torchbench"):
            by_name[3][_fold(alias)].append(setup)

    @cache
    def by_value(model: str, key: str) -> dict[str | None, set[Setup]]:
        groups = defaultdict(set)
        for setup in by_name[2].get(model) or by_name[3][model]:
            groups[setup.shown(key)].add(setup)
        return groups

    places = {setup: place for place, setup in enumerate(labels)}
    matches = []
    for row in expected.rows:
        named = by_name[0].get(row.name) or by_name[1].get(_fold(row.name))
        if not named:
            model, *words = row.name.split()
            model, pairs = _fold(model), (word.partition("=") for word in words)
            chosen = sorted((by_value(model, key)[value.lower()] for key, _, value in pairs), key=len)
            named = by_name[2].get(model) or by_name[3][model]
            if chosen:
                named = sorted(set.intersection(*chosen), key=places.__getitem__)
        matches.append((row, _narrow(row, named)))
    return matches


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def _narrow(row: Row, setups: list[Setup]) -> list[Setup]:
    """The CPU format's columns must agree. `dev` and `batch_size` only choose among several."""
    wanted = dict(row.values)
    if "dtype" in wanted:
        wanted["dtype"] = upstream_dtype(wanted["dtype"])
    if wanted.get("backend") == "aot_inductor":
        wanted["backend"] = "aoti"
    columns = [column for column in (*_VARIANT_COLUMNS, "dev", "batch_size") if column in wanted]
    rows = {setup: upstream_row(setup) for setup in setups} if columns else {}
    for column in columns:
        agreeing = [setup for setup in setups if rows[setup][column] in (None, wanted[column])]
        setups = agreeing if agreeing or column in _VARIANT_COLUMNS else setups
    return setups


def check(expected: Expected, labels: dict[Setup, str], tolerance: float) -> list[Outcome]:
    outcomes, listed = [], set()
    for row, setups in match_rows(expected, labels):
        variant = " ".join([row.name, *(row.values[c] for c in _VARIANT_COLUMNS if c in row.values)])
        if not setups:
            outcomes.append(Outcome(MISSING, variant, [f"no result for line {row.line}"]))
        for setup in setups:
            listed.add(setup)
            found = list(_hold(row.values, setup, tolerance, "accuracy" in expected.columns))
            verdict = min((verdict for verdict, _ in found), key=list(EXIT_CODES).index)
            found += [
                (PASS, f"no {c} expected")
                for c in FIGURES
                if c in expected.columns and c not in row.values and not setup.failed
            ]
            name = variant if labels[setup] == row.name else f"{variant} (by {labels[setup]})"
            outcomes.append(Outcome(verdict, name, [detail for _, detail in found]))
    for setup, label in labels.items():
        if setup not in listed:
            details = (
                [f"{setup.status}, and no row expects it", setup.cause] if setup.failed else [setup.status]
            )
            outcomes.append(Outcome(FAIL if setup.failed else UNLISTED, label, details))
    return outcomes


def _hold(
    wanted: dict[str, Any], setup: Setup, tolerance: float, has_accuracy: bool
) -> Iterator[tuple[str, str]]:
    yield _status(wanted, setup, has_accuracy)
    # A run that did not get to the end counted nothing, whatever its row holds.
    if "graph_breaks" in wanted and wanted.get("accuracy", "pass") in _RAN_TO_THE_END:
        count, most = setup.graph_breaks, wanted["graph_breaks"]
        if count is not None:
            verdict = FAIL if count > most else IMPROVED if count < most else PASS
            yield verdict, f"graph breaks {count}" + ("" if count == most else f", expected {most}")
        elif not setup.failed:
            yield INCONCLUSIVE, f"graph breaks were not counted, expected {most}"
    if setup.failed or not (wanted.get("speedup") or wanted.get("compression_ratio")):
        return
    device = setup.settings.get("device")
    if wanted.get("dev", device) != device:
        yield INCONCLUSIVE, f"the row's figures are for {wanted['dev']}, and this ran on {device}"
        return
    if target := wanted.get("speedup"):
        yield _ratio("speed-up", setup.speedup, setup.speedup_interval, target, tolerance)
    if target := wanted.get("compression_ratio"):
        ratio = setup.median(lambda result: result.compression_ratio)
        yield _ratio("compression ratio", ratio, None, target, _COMPRESSION_TOLERANCE)
    batch = setup.settings.get("batch_size")
    if wanted.get("batch_size", batch) != batch:
        yield PASS, f"batch size {batch}, where the row has {wanted['batch_size']}"
    if setup.settings.get("size") == "tiny":
        yield PASS, "size=tiny"


def _status(wanted: dict[str, Any], setup: Setup, has_accuracy: bool) -> tuple[str, str]:
    word, status = wanted.get("accuracy"), setup.status
    expected = UPSTREAM_STATUSES.get(word or "", word)
    marked_failed = word is None and wanted.get("speedup") == 0  # the harness's mark
    if setup.failed:
        if status != "running" and (status == expected or marked_failed):
            return EXPECTED_FAILURE, status
        return FAIL, f"{status}, expected {word or 'a good run'} ({setup.cause})"
    if status == "unchecked" and has_accuracy:
        return FAIL if word == "pass" else INCONCLUSIVE, "accuracy was not checked; run it with accuracy=true"
    if marked_failed or word not in (None, "pass", "pass_due_to_skip"):
        return IMPROVED, f"status {status}, expected {word or 'a failure'}"
    reduced = setup.worst.accuracy and setup.worst.accuracy.scope == "reduced"
    return PASS, f"accuracy {status}" + (" on fewer layers" if reduced else "")


def _ratio(
    figure: str, value: float | None, interval: Sequence[float] | None, target: float, tolerance: float
) -> tuple[str, str]:
    if value is None:
        return INCONCLUSIVE, f"{figure} was not measured, expected {target:g}"
    low, high = interval if interval and interval[0] <= value <= interval[1] else (value, value)
    spread = f" (95%: {low:.3f} to {high:.3f})" if low < high else ""
    detail = f"{figure} {value:.3f}{spread}, expected {target:g}"
    least = target * (1 - tolerance) * (1 - 1e-6)  # a file holds seven digits
    if value >= least:
        return IMPROVED if value > target * (1 + tolerance) and low > target else PASS, detail
    if high >= least:
        return INCONCLUSIVE, f"{detail}: too low, but within its noise; add steps or repeats"
    return FAIL, f"{detail}, at least {least:.3f}"


def update(expected: Expected, labels: dict[Setup, str]) -> tuple[list[str], list[str]]:
    """Changes the rows in place. Returns what it did, and the results that it could not record."""
    done, refused, listed = [], [], set()

    def recordable(setups: list[Setup]) -> bool:
        reasons = [f"{labels[s]}: {reason}" for s in setups if (reason := _unrecordable(s, expected.columns))]
        refused.extend(reasons)
        return not reasons

    for row, setups in match_rows(expected, labels):
        listed.update(setups)
        if not setups:
            done.append(f"kept {row.name}, which has no result; delete line {row.line} if it is not wanted")
        elif recordable(setups) and (changes := _record(expected, row, setups)):
            done.append(f"changed {row.name}: {', '.join(changes)}")
    by_variant = "backend" in expected.columns
    added: dict[tuple, list[Setup]] = defaultdict(list)
    for setup, label in labels.items():
        if setup not in listed and recordable([setup]):
            figures = upstream_row(setup)
            key = (setup.model, *(figures[column] for column in _VARIANT_COLUMNS)) if by_variant else (label,)
            added[key].append(setup)
    for (name, *_), setups in added.items():
        row = Row(0, [], {"name": name})
        expected.rows.append(row)
        expected.set(row, "name", name)
        done.append(f"added {name}: {', '.join(_record(expected, row, setups))}")
    return done, refused


def _unrecordable(setup: Setup, columns: Sequence[str]) -> str | None:
    if setup.status == "running":
        return "it has not finished"
    if setup.status == "unchecked" and "accuracy" in columns:
        return "its accuracy was not checked"
    if "speedup" in columns and not setup.failed and setup.speedup is None:
        return "it has no speed-up"
    return None


def _record(expected: Expected, row: Row, setups: list[Setup]) -> list[str]:
    """Of several setups the row takes the worst figures, so that all of them pass afterwards."""
    rows = [upstream_row(setup) for setup in sorted(setups, key=lambda s: (not s.failed, s.speedup or 0))]
    figures = dict(rows[0])
    for column, pick in (("graph_breaks", max), ("compression_ratio", min)):
        figures[column] = pick((each[column] for each in rows if each[column] is not None), default=None)
    changes = []
    for column in expected.columns:
        if column not in figures or (row.line and column in _VARIANT_COLUMNS):
            continue
        old, new = row.values.get(column), figures[column]
        if UPSTREAM_STATUSES.get(old or "", old) == new and new is not None:
            continue
        if new is None and not setups[0].failed and column in row.values:
            continue  # this run did not measure it, which is no reason to stop expecting it
        if change := expected.set(row, column, new):
            changes.append(change)
    return changes
