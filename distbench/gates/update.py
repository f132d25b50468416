"""`check --update`: records setups in the rows of an expected file. A refused row stays as it is."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from distbench.gates.columns import COUNTS, RATIOS, SELECTORS, UPSTREAM_STATUSES
from distbench.gates.expectations import ACCIDENTS, expected_failure
from distbench.gates.expected import Expected, Row
from distbench.gates.matching import match_rows, mismatches
from distbench.results.meshes import mark_words
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.setups import Setup
from distbench.results.upstream import FINISHED, selectors_of, upstream_row, with_zeros, worst_first


def update(expected: Expected, labels: dict[Setup, str]) -> tuple[list[str], list[str]]:
    """Changes the rows in place. Returns what it did, and the results that it could not record."""
    done, refused, listed = [], [], set()
    targets = []
    for match in match_rows(expected, labels):
        row = match.row
        listed.update(match.setups)
        if match.setups:
            targets.append((row, match.setups))
        else:
            done.append(f"kept {row.name}, which has no result; delete line {row.line} if it is not wanted")
    targets += _new_rows(expected, {setup: label for setup, label in labels.items() if setup not in listed})

    for row, setups in targets:
        reasons = [f"{labels[s]}: {reason}" for s in setups if (reason := _unrecordable(expected, row, s))]
        statuses = worst_first(_results(setups))
        if not reasons and len(statuses) > 1 and statuses[0] not in GOOD_STATUSES:
            reasons = [f"{row.name}: its setups end as {' and '.join(statuses)}; give each a row of its own"]
        if reasons:
            refused += reasons
            continue
        if not row.line:
            expected.rows.append(row)
            expected.set(row, "name", row.name)
        if changes := _record(expected, row, setups):
            done.append(f"{'changed' if row.line else 'added'} {row.name}: {', '.join(changes)}")
    return done, refused


def _results(setups: Sequence[Setup]) -> list[Result]:
    return [result for setup in setups for result in setup.results]


def _new_rows(expected: Expected, labels: dict[Setup, str]) -> list[tuple[Row, list[Setup]]]:
    groups: dict[tuple, list[Setup]] = defaultdict(list)
    for setup, label in labels.items():
        cells = [value for column, value in selectors_of(setup).items() if column in expected.columns]
        name = " ".join([setup.model, *mark_words(setup.settings)]) if expected.is_cpu_format else label
        groups[name, *cells].append(setup)
    return [(Row(0, [], {"name": name}), setups) for (name, *_), setups in groups.items()]


def _unrecordable(expected: Expected, row: Row, setup: Setup) -> str | None:
    columns, results = expected.columns, setup.results
    status, *others = statuses = worst_first(results)
    unspoken = {column: value for column, value in expected.scope.items() if column not in columns}
    if not row.line and (apart := mismatches(unspoken, setup)):
        return f"it has {' and '.join(apart.values())} as the file's name or format says"
    if "running" in statuses:
        return "it has not finished"
    if accident := next((each for each in statuses if each in ACCIDENTS), None):
        return f"it ended as {accident}, which may be an accident; run it again"
    if "unchecked" in statuses and "accuracy" in columns and not results[0].recording:
        return "its accuracy was not checked"
    if status in GOOD_STATUSES:
        untimed = "speedup" in columns and any(result.speedup is None for result in results)
        return "it has no speed-up" if untimed else None
    if others:
        return f"its repeats end as {' and '.join(statuses)}, and a row would let them all fail"
    if "accuracy" in columns:
        return None
    if "speedup" not in columns:
        return f"it ended as {status}, and the file has no accuracy column to say so"
    if limit := row.values.get("speedup"):
        return (
            f"it ended as {status}; to expect that, replace the speed-up {limit:g} on line {row.line} with 0"
        )
    return None


def _worst_figures(setups: Sequence[Setup]) -> dict[str, Any]:
    """Of several setups a row takes the worst figures, so that all of them pass afterwards."""
    rows = [upstream_row(setup) for setup in setups]
    figures = min(rows, key=lambda row: row["speedup"] or 0)
    for column in COUNTS:
        figures[column] = max((row[column] for row in rows if row[column] is not None), default=None)
    if figures["compression_ratio"]:
        figures["compression_ratio"] = min(
            r.compression_ratio for r in _results(setups) if r.compression_ratio
        )
    return figures


def _record(expected: Expected, row: Row, setups: Sequence[Setup]) -> list[str]:
    figures = _worst_figures(setups)
    status = figures["accuracy"]
    marks = figures if status in GOOD_STATUSES else with_zeros(figures)
    changes, kept = [], []
    for column in expected.columns:
        if column not in figures or (row.line and column in SELECTORS):
            continue
        old, new = row.values.get(column), figures[column]
        if new is None and old is not None:
            # This run did not measure it, which is no reason to stop expecting it.
            is_limit = column in COUNTS or (column in RATIOS and old)
            kept += [f"{column} {old:g}"] if is_limit else []
            continue
        if new is None and not (column in COUNTS and status in FINISHED):
            new = marks[column]
        is_same = new is None or UPSTREAM_STATUSES.get(old or "", old) == new
        if not is_same and (change := expected.set(row, column, new)):
            changes.append(change)
    if changes and kept:
        suspended = status not in GOOD_STATUSES and expected_failure(row.values) is None
        why = f"cannot fail while the row expects {status}" if suspended else "this run did not measure"
        changes.append(f"kept {' and '.join(kept)}, which {why}")
    return changes
