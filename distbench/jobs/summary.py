"""The table at the end of a sweep: fastest first, with scaling efficiency where the world size varies."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from distbench.common.console import make_console, make_table, plain
from distbench.common.units import format_size
from distbench.config.keys import Role
from distbench.jobs.points import Point, stored_result
from distbench.results.record import GOOD_STATUSES, Result

_MOST_REASON_CHARACTERS = 200


@dataclass(eq=False)
class PointResults:
    """One point with its repeats. Only good runs give figures: a failed one's are partial or untrue."""

    point: Point
    results: list[Result | None]

    @property
    def good(self) -> list[Result]:
        return [result for result in self.results if result and result.status in GOOD_STATUSES]

    def figure(self, read: Callable[[Result], float | None]) -> float | None:
        values = [value for result in self.good if (value := read(result)) is not None]
        return median(values) if values else None

    def of_arm(self, name: str) -> float | None:
        return self.figure(lambda result: getattr(result.main_arm, name, None))

    @property
    def status(self) -> str:
        counts = Counter(result.status if result else "not run" for result in self.results)
        return ", ".join(
            f"{count} {name}" if len(self.results) > 1 else name for name, count in counts.items()
        )


def status_line(result: Result) -> str:
    """Says in one line how a launch ended."""
    if result.error:
        rank = "" if result.error.rank is None else f" on rank {result.error.rank}"
        reason = result.error.message.partition("\n")[0][:_MOST_REASON_CHARACTERS]
        return f"{result.status}{rank}: {reason}"
    arm = result.main_arm
    if result.status in GOOD_STATUSES and arm and arm.step_ms:
        return f"{result.status}, {arm.step_ms:,.1f} ms a step"
    return result.status


def _fastest_first(points: Sequence[Point]) -> list[PointResults]:
    rows: dict[str, PointResults] = {}
    for point in points:
        rows.setdefault(repr(point.varied), PointResults(point, [])).results.append(stored_result(point))
    return sorted(
        rows.values(),
        key=lambda row: (-(row.of_arm("tokens_per_s") or 0), -(row.of_arm("sequences_per_s") or 0)),
    )


def scaling_efficiencies(rows: Sequence[PointResults]) -> list[float | None]:
    """Throughput a rank, over that of the smallest world size that ran the same thing on the same devices."""
    series: dict[str, list[tuple[int, float, PointResults]]] = {}
    for row in rows:
        if (rate := row.of_arm("sequences_per_s")) and (size := row.good[0].environment.get("world_size")):
            series.setdefault(_series(row), []).append((size, rate / size, row))
    efficiencies: dict[PointResults, float] = {}
    for members in series.values():
        smallest = min(size for size, _, _ in members)
        if any(size > smallest for size, _, _ in members):
            base = max(rate for size, rate, _ in members if size == smallest)
            efficiencies |= {row: rate / base for _, rate, row in members}
    return [efficiencies.get(row) for row in rows]


def _series(row: PointResults) -> str:
    result = row.good[0]
    others = {key: text for key, text in row.point.varied.items() if key not in Role.LAUNCH.keys}
    # On a CPU, a rank's threads are its device.
    threads = result.environment.get("threads") if result.config.get("device") == "cpu" else None
    devices = sorted(set(result.environment.get("devices", ())))
    return json.dumps([others, devices, threads, _chosen_batch(result)], sort_keys=True)


def _chosen_batch(result: Result) -> int | None:
    """What batch_size=auto became, which a point's label does not show."""
    return result.config["batch_size"] if "batch_size" in result.chosen else None


def print_summary(points: Sequence[Point], root: Path) -> bool:
    """Prints the table and the failures. Returns whether every point has a good result."""
    rows = _fastest_first(points)
    columns: dict[str, tuple[list[float | None], Callable[[float], str]]] = {
        "ranks": ([row.point.world_size for row in rows], str),
        "chosen batch": ([row.figure(_chosen_batch) for row in rows], "{:g}".format),
        "tokens/s": ([row.of_arm("tokens_per_s") for row in rows], "{:,.1f}".format),
        "step ms": ([row.of_arm("step_ms") for row in rows], "{:,.1f}".format),
        "speed-up": ([row.figure(lambda result: result.speedup) for row in rows], "{:.2f}x".format),
        "peak memory": ([row.of_arm("peak_memory_bytes") for row in rows], format_size),
        "scaling efficiency": (scaling_efficiencies(rows), "{:.0%}".format),
    }
    columns = {name: column for name, column in columns.items() if any(column[0])}
    table = make_table()
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("point", overflow="fold")
    table.add_column("status", overflow="fold")
    for name, (values, show) in columns.items():
        widest = max(len(text) for text in (*name.split(), *(show(value) for value in values if value)))
        table.add_column(name, justify="right", width=widest)
    for index, row in enumerate(rows):
        place = str(index + 1) if row.of_arm("sequences_per_s") else "-"
        cells = [
            "-" if (value := values[index]) is None else show(value) for values, show in columns.values()
        ]
        status = plain(row.status, "green" if len(row.good) == len(row.results) else "red")
        table.add_row(place, plain(row.point.label), status, *cells)
    console = make_console()
    console.print("", table, "", sep="\n")
    if "step ms" in columns:
        over = ", and medians over the good repeats" if len(rows) < len(points) else ""
        print(f"Figures are the compiled arm's, or the eager arm's with compile=none{over}.")
    for row in rows:
        for result in row.results:
            if result and result.status not in GOOD_STATUSES:
                print(plain(f"{row.point.label}: {status_line(result)}"))
    print(plain(f"results   {root}"), flush=True)
    return all(len(row.good) == len(row.results) for row in rows)
