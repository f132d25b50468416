"""The advice of `tune` as a table and as JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict

from rich.table import Table

from distbench.common.console import make_console, make_table, plain, print_lines
from distbench.common.secrets import redact
from distbench.common.units import format_size
from distbench.config.command_line import Settings, as_words
from distbench.results.budget import format_amount
from distbench.results.meshes import DEGREE_KEYS
from distbench.search.advice import Advice, Placing
from distbench.views.plan_table import ranged


def print_advice(advice: Advice, as_json: bool) -> None:
    if as_json:
        print(json.dumps(redact(asdict(advice)), indent=1))
        return
    if advice.ranking:
        make_console().print("", _table(advice), "", sep="\n")
    lines = list(advice.notes)
    if advice.would_fit:
        lines += ["With one change to it, this would fit:", *(f"  {text}" for text in advice.would_fit)]
    if advice.export:
        lines.append(f"For your own job (or --to trainer, or --to python): {advice.export}")
    if advice.command:
        lines += [f"The winner (accuracy: {advice.accuracy}):", "", advice.command]
    print_lines(redact(lines))


def _table(advice: Advice) -> Table:
    placings, columns = advice.ranking, _columns(advice)
    table = make_table()
    table.add_column("", no_wrap=True)
    table.add_column("settings that differ", overflow="fold")
    for name in columns:
        table.add_column(name, justify="right", no_wrap=True)
    for each, words in zip(placings, _differences(placings), strict=True):
        cells = (read(each) or "-" for read in columns.values())
        table.add_row(each.verdict + "\n(yours)" * each.own, plain(redact(" ".join(words))), *cells)
    return table


def _columns(advice: Advice) -> dict[str, Callable[[Placing], str | None]]:
    """Those that some row has a figure for. An estimate has its range below it."""

    def figure(value: float | None, ends: list[float] | None) -> str | None:
        return ranged(value, ends) or (format_amount(value) if value else None)

    def speed(value: float | None, ends: list[float] | None) -> str | None:
        return f"{value:,.1f}" if value and advice.measured else figure(value, ends)

    def memory(each: Placing) -> str | None:
        size = each.peak_memory_bytes
        return format_size(size) + "\nmarginal" * each.marginal if size else None

    label = "" if advice.measured else "estimated\n"
    batches_differ = len({each.global_batch_size for each in advice.ranking}) > 1
    always: dict[str, Callable[[Placing], str | None]] = {
        f"{label}tokens/s": lambda each: speed(each.tokens_per_s, each.tokens_per_s_range),
        f"{label}step ms": lambda each: speed(
            each.step_ms, None if each.tokens_per_s else each.step_ms_range
        ),
        f"{label}peak memory": memory,
    }
    if any(each.hours for each in advice.ranking):  # the hours say as much, and the settings need the room
        del always[f"{label}step ms"]
    optional: dict[str, Callable[[Placing], str | None]] = {
        "global\nbatch": lambda each: f"{each.global_batch_size:,}" if batches_differ else None,
        f"{label}hours": lambda each: figure(each.hours, each.hours_range),
        f"{label}cost": lambda each: figure(each.cost, each.cost_range),
    }
    return always | {name: read for name, read in optional.items() if any(map(read, advice.ranking))}


def _differences(placings: list[Placing]) -> list[list[str]]:
    several = len({each.world_size for each in placings}) > 1
    rows: list[Settings] = [
        ({"world_size": str(p.world_size)} if several else {}) | p.settings for p in placings
    ]
    keys = dict.fromkeys(key for row in rows for key in row)
    differing = [key for key in keys if len({row.get(key) for row in rows}) > 1] or list(keys)
    plain_mesh = [f"{key}=1" for key in differing if key in DEGREE_KEYS]
    return [as_words({key: row[key] for key in differing if key in row}) or plain_mesh for row in rows]
