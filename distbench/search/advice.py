"""What `tune` concludes, as a record, a table and JSON."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich.table import Table

from distbench.common.console import make_console, make_table, plain, print_lines
from distbench.common.secrets import redact
from distbench.common.units import format_size
from distbench.config.command_line import Settings, as_words
from distbench.results.meshes import DEGREE_KEYS, FORCED_BALANCE
from distbench.search.search import NEGLIGIBLE, Candidate
from distbench.search.trials import Measured

_SHOWN_PLANS = 8
_PLAN_RESOLUTION = 0.95  # estimates nearer than this say nothing about the order


@dataclass(frozen=True)
class Placing:
    settings: Settings
    verdict: str  # winner, tied, slower, or why it is out
    tokens_per_s: float | None
    step_ms: float | None
    peak_memory_bytes: int | None
    launches: int
    command: str


@dataclass(frozen=True)
class Advice:
    measured: bool  # if not, every figure is an estimate
    command: str | None = None  # the winner's
    accuracy: str | None = None  # the winner's
    ranking: list[Placing] = field(default_factory=list)
    would_fit: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def nothing_fits(leanest: Candidate, remedies: list[str]) -> Advice:
    plan = leanest.plan
    needs = format_size(plan.peak_memory_bytes)
    note = (
        f"Nothing fits in {format_size(plan.usable_memory_bytes)} a rank. The leanest candidate is estimated "
        f"at {needs}: {' '.join(as_words(leanest.settings))}"
    )
    return Advice(measured=False, would_fit=[*remedies, f"{needs} of usable memory a rank"], notes=[note])


def from_plans(candidates: Sequence[Candidate], start: list[str]) -> Advice:
    # A plan's memory may be a little low, so room to spare is worth more than a negligible gain.
    fastest = (each for each in candidates if each.rate >= (1 - NEGLIGIBLE) * candidates[0].rate)
    best = min(fastest, key=lambda each: each.plan.peak_memory_bytes)
    if not best.rate:
        return Advice(
            measured=False, notes=["The hardware lacks a rate, so its plans have no time to rank by."]
        )
    ranking, shown = [], [best, *(other for other in candidates if other is not best)][:_SHOWN_PLANS]
    for each in shown:
        tied = each.rate >= _PLAN_RESOLUTION * best.rate
        verdict = "winner" if each is best else "tied" if tied else "slower"
        figures = each.plan.tokens_per_s, each.plan.step_ms, each.plan.peak_memory_bytes
        command = shlex.join([*start, *as_words(each.settings)])
        ranking.append(Placing(each.settings, verdict, *figures, 0, command))
    note = (
        f"Ranked from the plan alone, for {best.plan.world_size} x {best.plan.hardware['name']}: "
        "every figure is an estimate, nothing was measured, and accuracy is unchecked. "
        "Estimates within 5% are tied, and of those within 2% of the fastest, the leanest wins."
    )
    notes = [note, *_mesh_notes(shown)]
    if any(each.settings.get("parallel.expert", "1") != "1" for each in shown):
        notes.append("A plan loads all experts evenly. A real router does not, which costs time and memory.")
    return Advice(False, ranking[0].command, "unchecked", ranking, notes=notes)


def _mesh_notes(shown: Sequence[Candidate]) -> list[str]:
    notes = []
    if any(each.ranks_a_batch > 1 for each in shown):
        notes.append("batch_size is for each data-parallel rank: tensor and context ranks share their batch.")
    if shown[0].plan.config.get("routing") == "balanced":
        notes.append(f"Every figure is with {FORCED_BALANCE}, which is not the model's own workload.")
    return notes


def from_trials(trials: Sequence[Measured], start: list[str], memory_limit: int | None, root: Path) -> Advice:
    check = trials[0].results[-1]
    won = check and len(trials[0].results) > 1 and not trials[0].fault(memory_limit)
    ranking = []
    for trial in trials:
        verdict = trial.fault(memory_limit) or _verdict(trial, trials[0] if won else None)
        figures = trial.mean("tokens_per_s"), trial.mean("step_ms"), trial.peak_memory_bytes
        command = shlex.join([*start, *as_words(trial.candidate.settings)])
        ranking.append(Placing(trial.candidate.settings, verdict, *figures, len(trial.results), command))
    notes = ["Speeds are measured, of the compiled arm if there is one. Memory is the larger arm's."]
    if any(placing.verdict == "tied" for placing in ranking):
        notes.append("Tied candidates are within the noise between launches.")
    notes += _mesh_notes([trial.candidate for trial in trials])
    notes.append(f"The runs are in {root}")
    if not (won and check):
        return Advice(True, ranking=ranking, notes=["No candidate ran within the limits and passed.", *notes])
    notes += check.accuracy.notes if check.accuracy and check.verdict != "pass" else []
    return Advice(True, ranking[0].command, check.status, ranking, notes=notes)


def _verdict(trial: Measured, winner: Measured | None) -> str:
    if winner is None:
        return "unchecked"
    if trial is winner:
        return "winner"
    # The winner's second launch may have come out below another's only one.
    return "tied" if trial.rate > winner.rate or trial.ties_with(winner) else "slower"


def print_advice(advice: Advice, as_json: bool) -> None:
    if as_json:
        print(json.dumps(redact(asdict(advice)), indent=1))
        return
    if advice.ranking:
        make_console().print("", _table(advice), "", sep="\n")
    lines = list(advice.notes)
    if advice.would_fit:
        lines += ["With one change to it, this would fit:", *(f"  {text}" for text in advice.would_fit)]
    if advice.command:
        lines += [f"The winner (accuracy: {advice.accuracy}):", "", advice.command]
    print_lines(redact(lines))


def _table(advice: Advice) -> Table:
    placings, label = advice.ranking, "" if advice.measured else "estimated "
    keys = dict.fromkeys(key for each in placings for key in each.settings)
    differing = [key for key in keys if len({each.settings.get(key) for each in placings}) > 1] or list(keys)
    table = make_table()
    table.add_column("", no_wrap=True)
    table.add_column("settings that differ", overflow="fold")
    for name in ("tokens/s", "step ms", "peak memory"):
        table.add_column(label + name, justify="right", width=11)
    for each in placings:
        shown = as_words({key: each.settings[key] for key in differing if key in each.settings})
        shown = shown or [f"{key}=1" for key in differing if key in DEGREE_KEYS]
        numbers = [f"{value:,.1f}" if value else "-" for value in (each.tokens_per_s, each.step_ms)]
        memory = format_size(each.peak_memory_bytes) if each.peak_memory_bytes else "-"
        table.add_row(each.verdict, plain(redact(" ".join(shown))), *numbers, memory)
    return table
