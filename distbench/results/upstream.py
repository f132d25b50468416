"""Setups as rows of the CSV files of PyTorch's benchmarks/dynamo harness, in its columns and units."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from distbench.results.record import Result
from distbench.results.setups import Setup, arm_figure, compile_seconds
from distbench.results.table import plain

_GRAPH_COLUMNS = ("calls_captured", "unique_graphs", "graph_breaks", "unique_graph_breaks")
ACCURACY_COLUMNS = ("dev", "name", "batch_size", "accuracy", *_GRAPH_COLUMNS, "compilation_latency")
PERFORMANCE_COLUMNS = (
    "dev",
    "name",
    "batch_size",
    "speedup",
    "abs_latency",
    "compilation_latency",
    "compression_ratio",
    "eager_peak_mem",
    "dynamo_peak_mem",
    *_GRAPH_COLUMNS,
)
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def upstream_row(setup: Setup) -> dict[str, Any]:
    """Every column but the name. Times are ms (a step) and s (compiling); memory is decimal GB."""

    def figure(read: Callable[[Result], float | None], unit: float = 1) -> float | None:
        value = None if setup.failed else setup.median(read)
        return None if value is None else value / unit

    settings = setup.settings
    compiles = (launch.result.compile for launch in setup.launches if launch.result.compile)
    seen = max(compiles, key=lambda compilation: compilation.graph_breaks or 0, default=None)
    counted = seen and seen.graph_breaks is not None
    return {
        "dev": None if setup.unresolved("device") else settings["device"],
        "batch_size": settings.get("batch_size"),
        "backend": settings.get("compile.name"),
        "dtype": None if setup.unresolved("precision") else upstream_dtype(settings["precision"]),
        "shape": "dynamic" if settings.get("compile.dynamic") else "static",
        "wrapper": "cpp" if settings.get("compile.cpp_wrapper") else "default",
        "accuracy": setup.status,
        # 0 is the harness's mark for a failed run. Its gates would read an empty cell as NaN, and pass it.
        "speedup": 0.0 if setup.failed else setup.speedup,
        "abs_latency": figure(arm_figure("compiled", "step_ms")),
        "compilation_latency": figure(compile_seconds),
        "compression_ratio": figure(lambda result: result.compression_ratio),
        "eager_peak_mem": figure(arm_figure("eager", "peak_memory_bytes"), 1e9),
        "dynamo_peak_mem": figure(arm_figure("compiled", "peak_memory_bytes"), 1e9),
        "calls_captured": seen.calls_captured if seen else None,
        "unique_graphs": seen.graphs if seen else None,
        "graph_breaks": setup.graph_breaks,
        "unique_graph_breaks": len(seen.graph_break_reasons or ()) if seen and counted else None,
    }


def upstream_dtype(precision: str) -> str:
    return _DTYPES.get(precision, precision)


def upstream_csvs(labels: dict[Setup, str]) -> dict[str, str]:
    """The harness's scripts look a row up by name alone, so a model with several setups gets their labels."""
    names: Counter[str] = Counter()
    rows, timed = [], []
    for setup, label in labels.items():
        name = plain(label).plain.replace("\n", " ")
        names[name] += 1
        rows.append(upstream_row(setup) | {"name": name if names[name] == 1 else f"{name} ({names[name]})"})
        if setup.settings.get("accuracy") != "only":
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
