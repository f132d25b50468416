"""Setups as rows of the CSV files of PyTorch's benchmarks/dynamo harness, in its columns and units."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

from distbench.common.console import plain
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.setups import Setup, arm_figure, compile_seconds

_GRAPH_COLUMNS = ("calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks")
_TIMED_COLUMNS = (
    "speedup",
    "abs_latency",
    "compilation_latency",
    "compression_ratio",
    "eager_peak_mem",
    "dynamo_peak_mem",
)
_OUR_COLUMNS = ("task", "backend")  # the harness has them in its files' names
_FIRST_COLUMNS = ("dev", "name", "batch_size")
ACCURACY_COLUMNS = (*_FIRST_COLUMNS, "accuracy", *_GRAPH_COLUMNS, "compilation_latency", *_OUR_COLUMNS)
PERFORMANCE_COLUMNS = (*_FIRST_COLUMNS, *_TIMED_COLUMNS, *_GRAPH_COLUMNS, *_OUR_COLUMNS)
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# A run with one of these has taken all its steps, so its counts are whole.
FINISHED = (*GOOD_STATUSES, "eager_two_runs_differ", "fail_accuracy")


def worst_first(results: Sequence[Result]) -> list[str]:
    """The statuses among `results`, whatever their order: crashes, then wrong runs, then good ones."""
    statuses = {result.status for result in results}
    return [*sorted(statuses.difference(FINISHED)), *(s for s in reversed(FINISHED) if s in statuses)]


def upstream_row(setup: Setup) -> dict[str, Any]:
    """Every column but the name. Times are ms (a step) and s (compiling); memory is decimal GB."""

    def gigabytes(arm: str) -> float | None:
        peak = setup.figure(arm_figure(arm, "peak_memory_bytes"))
        return peak and peak / 1e9

    compiles = [result.compile for result in setup.results if result.compile and result.status in FINISHED]
    seen = max(compiles, key=lambda c: (c.graph_breaks, c.graphs, c.calls_captured or 0), default=None)
    return selectors_of(setup) | {
        "accuracy": worst_first(setup.results)[0],
        "speedup": None if setup.failed else setup.speedup,
        "abs_latency": setup.figure(arm_figure("compiled", "step_ms")),
        "compilation_latency": setup.figure(compile_seconds),
        "compression_ratio": setup.figure(lambda result: result.compression_ratio),
        "eager_peak_mem": gigabytes("eager"),
        "dynamo_peak_mem": gigabytes("compiled"),
        "calls_captured": seen and seen.calls_captured,
        "unique_graphs": seen and seen.graphs,
        "graph_breaks": seen and seen.graph_breaks,
        "unique_graph_breaks": seen and len(seen.graph_break_reasons),
        "recompiles": max((compilation.recompiles for compilation in compiles), default=None),
    }


def selectors_of(setup: Setup) -> dict[str, Any]:
    """The columns that say what ran. A run that failed early has not resolved them all."""
    settings = setup.settings
    return {
        "dev": None if setup.unresolved("device") else settings["device"],
        "task": settings.get("task"),
        "batch_size": 0 if settings.get("batch_size") == "auto" else settings.get("batch_size"),
        "backend": settings.get("compile.name"),
        "dtype": None if setup.unresolved("precision") else upstream_dtype(settings["precision"]),
        "shape": "dynamic" if settings.get("compile.dynamic") else "static",
        "wrapper": "cpp" if settings.get("compile.cpp_wrapper") else "default",
    }


def with_zeros(row: dict[str, Any]) -> dict[str, Any]:
    """Writes 0 where a run failed or compiled nothing, as the harness does.

    Its scripts read an empty cell as NaN, and then crash or pass the row.
    """
    columns = _GRAPH_COLUMNS if row["graph_breaks"] is None else ()
    failed = row["accuracy"] not in GOOD_STATUSES
    timed = _TIMED_COLUMNS if failed else ("compilation_latency",) if row["backend"] == "none" else ()
    return row | dict.fromkeys((*columns, *timed), 0)


def upstream_dtype(precision: str) -> str:
    return _DTYPES.get(precision, precision)


def upstream_csvs(labels: dict[Setup, str]) -> dict[str, str]:
    """The harness's scripts look a row up by name alone, so a model with several setups gets their labels."""
    names: Counter[str] = Counter()
    rows, timed = [], []
    for setup, label in labels.items():
        name = plain(label).plain.replace("\n", " ")
        names[name] += 1
        row = with_zeros(upstream_row(setup))
        rows.append(row | {"name": name if names[name] == 1 else f"{name} ({names[name]})"})
        meant_to_compare_arms = row["backend"] != "none" and setup.settings.get("accuracy") != "only"
        if meant_to_compare_arms and row["speedup"] is not None:
            timed.append(rows[-1])
    return {"accuracy.csv": _csv(ACCURACY_COLUMNS, rows), "performance.csv": _csv(PERFORMANCE_COLUMNS, timed)}


def _csv(columns: Sequence[str], rows: list[dict[str, Any]]) -> str:
    lines = [columns, *([as_cell(row[column]) for column in columns] for row in rows)]
    return "".join(f"{csv_line(cells)}\n" for cells in lines)


def csv_line(cells: Sequence[str], delimiter: str = ",") -> str:
    stream = io.StringIO()
    has_hash = any("#" in cell for cell in cells)  # in quotes, it cannot be taken for a comment
    writer = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL if has_hash else csv.QUOTE_MINIMAL)
    writer.writerow(cells)
    return stream.getvalue().removesuffix("\r\n")


def as_cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, and `check` would skip one with a `#`."""
    if isinstance(value, float):
        return f"{value:.7g}"
    text = "" if value is None else str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "#")) else text
