"""The table at the end of a sweep, and its winners. The standings are those of the report."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.table import Table

from distbench.common.console import make_console, make_table, plain
from distbench.common.units import format_size
from distbench.config.keys import Role
from distbench.jobs.points import Point, stored_result
from distbench.results.labels import label_setups
from distbench.results.launches import Launch
from distbench.results.meshes import global_batch, has_degrees, mark_words
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.setups import Setup, arm_figure, group_launches
from distbench.views.report.contents import Contents, entry_name, lead_sentences, rate_text
from distbench.views.report.standings import Contest, Entry, hold_contests, name_workloads

_MOST_REASON_CHARACTERS = 200


@dataclass(eq=False)
class Row:
    """One setup, or a point without a result. Only one that takes part in a contest has figures."""

    label: str
    point: Point
    statuses: Counter[str] = field(default_factory=Counter)
    setup: Setup | None = None
    contest: Contest | None = None
    entry: Entry | None = None  # its faster arm
    place: int | None = None

    def figure(self, key: str) -> float | None:
        return self.entry.figure(key) if self.entry else None

    @property
    def chosen_batch(self) -> int | None:
        """What batch_size=auto became, which a point's label does not show."""
        results = self.setup.results if self.setup else []
        return next((r.config["batch_size"] for r in results if "batch_size" in r.chosen), None)

    @property
    def status(self) -> str:
        several = self.statuses.total() > 1
        return ", ".join(f"{count} {name}" if several else name for name, count in self.statuses.items())

    @property
    def colour(self) -> str:
        others = self.statuses.keys() - GOOD_STATUSES
        return "green" if not others else "yellow" if others == {"running"} else "red"


def status_line(result: Result) -> str:
    """Says in one line how a launch ended."""
    if result.error:
        rank = "" if result.error.rank is None else f" on rank {result.error.rank}"
        reason = result.error.message.partition("\n")[0][:_MOST_REASON_CHARACTERS]
        return f"{result.status}{rank}: {reason}"
    times = [arm.step_ms for arm in result.arms().values() if arm.step_ms]
    if result.status not in GOOD_STATUSES or not times:
        return result.status
    both = f" eager and {times[1]:,.1f} compiled" if len(times) > 1 else ""
    return f"{result.status}, {times[0]:,.1f} ms a step{both}"


def _gather_rows(points: Sequence[Point], results: Sequence[Result | None]) -> list[Row]:
    """Mostly a point is a setup. Its repeats on other hardware are another, and equal points are one."""
    point_in = {point.folder: point for point in points}
    launches = [Launch(p.folder, result) for p, result in zip(points, results, strict=True) if result]
    rows, rows_of = [], defaultdict(list)
    for setup in group_launches(launches):
        own = {point.label: point for point in (point_in[launch.path] for launch in setup.launches)}
        statuses = Counter[str](result.status for result in setup.results)
        rows.append(Row(" or ".join(own), next(iter(own.values())), statuses, setup))
        for label in own:
            rows_of[label].append(rows[-1])
    for namesakes in (alike for alike in rows_of.values() if len(alike) > 1):
        labels = label_setups([row.setup for row in namesakes if row.setup])
        for row in namesakes:
            words = labels[row.setup].removeprefix(row.setup.model).split() if row.setup else []
            said = {*row.label.split()} & {*mark_words(row.setup.settings)} if row.setup else set()
            row.label = " ".join([row.label, *(word for word in words if word not in said)])
    for point in (point for point, result in zip(points, results, strict=True) if not result):
        if not rows_of[point.label]:
            rows.append(Row(point.label, point))
            rows_of[point.label].append(rows[-1])
        rows_of[point.label][0].statuses["not run"] += 1
    return rows


def _rank(rows: Sequence[Row]) -> tuple[Contents, list[Row]]:
    """Holds the contests under the points' labels. Returns the rows by contest and place, the others last."""
    row_of = {row.setup: row for row in rows if row.setup}
    labels, workloads = {setup: row.label for setup, row in row_of.items()}, name_workloads(list(row_of))
    contents, ranked = Contents(labels, workloads, hold_contests(labels, workloads)), list[Row]()
    for contest in contents.contests:
        before = len(ranked)
        for entry in contest.entries:
            if not (row := row_of[entry.setup]).entry:
                ranked.append(row)
                row.contest, row.entry, row.place = contest, entry, len(ranked) - before
    return contents, [*ranked, *(row for row in rows if not row.entry)]


def scaling_efficiencies(rows: Sequence[Row]) -> list[float | None]:
    """Throughput a rank, over the same arm's on the fewest ranks that ran the same thing on like devices."""
    series = defaultdict(list)
    for row in rows:
        if row.entry and row.contest and row.contest.world_size:
            series[_series(row, row.entry.setup.good[0])].append((row.contest.world_size, row.entry, row))
    efficiencies: dict[Row, float] = {}
    for members in series.values():
        fewest = min(size for size, _, _ in members)
        if all(size == fewest for size, _, _ in members):
            continue
        bases = [entry.setup for size, entry, _ in members if size == fewest]
        for size, entry, row in members:
            read = arm_figure(entry.arm, "sequences_per_s")
            rate, base = entry.setup.median(read), max(setup.median(read) or 0 for setup in bases)
            if rate and base:
                efficiencies[row] = (rate / size) / (base / fewest)
    return [efficiencies.get(row) for row in rows]


def _series(row: Row, result: Result) -> str:
    others = {key: text for key, text in row.point.varied.items() if key not in Role.LAUNCH.keys}
    # On a CPU, a rank's threads are its device.
    threads = result.environment.get("threads") if result.config.get("device") == "cpu" else None
    devices = sorted(set(result.environment.get("devices", ())))
    return json.dumps([others, devices, threads, row.chosen_batch], sort_keys=True)


def _padding(result: Result) -> float | None:
    return result.data.padding_share if result.data else None


def _table(rows: Sequence[Row]) -> Table:
    def rates(unit: str) -> list[float | None]:
        return [
            row.entry.rate if row.entry and row.contest and row.contest.unit == unit else None for row in rows
        ]

    # Ranks that share a batch make a step smaller, so its time says little without its size.
    split = any(row.setup and has_degrees(row.setup.settings) for row in rows)
    columns: dict[str, tuple[list[Any], Callable[[Any], str]]] = {
        "ranks": ([row.point.world_size for row in rows], str),
        "chosen batch": ([row.chosen_batch for row in rows], str),
        "global batch": ([split and row.setup and global_batch(row.setup.settings) for row in rows], str),
        "faster arm": ([row.entry and row.entry.arm for row in rows], str),
        "tokens/s": (rates("tokens/s"), "{:,.1f}".format),
        "sequences/s": (rates("sequences/s"), "{:,.1f}".format),
        "padding": ([row.setup and row.setup.figure(_padding) for row in rows], "{:.0%}".format),
        "step ms": ([row.figure("step_ms") for row in rows], "{:,.1f}".format),
        "peak memory": ([row.figure("peak_memory_bytes") for row in rows], format_size),
        "compile speed-up": ([row.entry and row.entry.setup.speedup for row in rows], "{:.2f}x".format),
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
        cells = [show(values[index]) if values[index] else "-" for values, show in columns.values()]
        table.add_row(str(row.place or "-"), plain(row.label), plain(row.status, row.colour), *cells)
    return table


def print_summary(points: Sequence[Point], root: Path) -> bool:
    """Prints the table, the failures and the winners. Returns whether every point has a good result."""
    results = [stored_result(point) for point in points]
    contents, rows = _rank(_gather_rows(points, results))
    console = make_console()
    console.print("", _table(rows), "", sep="\n")
    if any(row.entry and row.entry.setup.speedup for row in rows):
        console.print("Each point was timed eager and compiled. Its row has the figures of the faster arm.")
    if any(row.entry and len(row.entry.rates) > 1 for row in rows):
        console.print("Figures are medians over the repeats.")
    if len(contents.contests) > 1:
        console.print("Places count within one workload and number of ranks.")
    if remark := contents.noise_remark:
        console.print(remark)
    for point, result in zip(points, results, strict=True):
        if result and result.status not in (*GOOD_STATUSES, "running"):
            print(plain(f"{point.label}: {status_line(result)}"))
    for contest in contents.contests:
        winner = contest.entries[0]
        rate = f"{rate_text(winner.rate)} {contest.unit}"
        print(plain(f"\n{contest.title}"))
        console.print(plain(f"Winner: {entry_name(winner)}, at {rate}.", "bold"), soft_wrap=True)
        for sentence in lead_sentences(contest):
            print(plain(f"  {sentence}"))
    if warning := contents.warning:
        print(f"\n{warning}")
    elif contents.contests and (missing := sum(result is None for result in results)):
        print(f"\nThe contest is not over: {missing:,} run(s) without a result may change what won.")
    print(plain(f"\nresults   {root}"), flush=True)
    return all(result and result.status in GOOD_STATUSES for result in results)
