"""What `tune` concludes from its plans or its runs."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from distbench.common.units import format_size
from distbench.config.command_line import Settings, as_words
from distbench.results.budget import Budget, make_budget
from distbench.results.meshes import FORCED_BALANCE
from distbench.search.search import NEGLIGIBLE, TIED, Candidate
from distbench.search.trials import Measured

_SHOWN_PLANS = 8


@dataclass(frozen=True)
class Goal:
    """What the user has asked for, as far as the advice depends on it."""

    starts: dict[int, list[str]]  # of the command that runs a candidate, by world size
    fixed: Settings = field(default_factory=dict)  # the keys that all candidates share
    global_batches: dict[int, int | None] = field(default_factory=dict)  # that the user's keys give
    objective: str = "speed"
    tokens: int | None = None
    exports: list[str] = field(default_factory=list)  # the start of the command that exports a candidate
    own: Candidate | None = None  # the settings of --from

    def command(self, candidate: Candidate) -> str:
        return shlex.join([*self.starts[candidate.plan.world_size], *self._words(candidate)])

    def export(self, candidate: Candidate) -> str | None:
        """It names what `auto` came to, since it may be run on another machine."""
        if not self.exports:
            return None
        words, config = self._words(candidate), candidate.plan.config
        found = {"precision": config["precision"]} | ({"device": "cpu"} if config["device"] == "cpu" else {})
        words += [word for word in as_words(found) if word not in words]
        return shlex.join(
            [*self.exports, *words, f"world_size={candidate.plan.world_size}", "--to", "accelerate"]
        )

    def _words(self, candidate: Candidate) -> list[str]:
        fixed = {key: text for key, text in self.fixed.items() if key not in candidate.settings}
        return as_words(fixed | candidate.settings)

    def score(self, candidate: Candidate) -> float:
        """Every rank has one price, so the cheapest is the fastest for each rank."""
        return candidate.rate * (candidate.plan.world_size if self.objective == "speed" else 1)


@dataclass(frozen=True, kw_only=True)
class Placing(Budget):
    settings: Settings
    verdict: str  # winner, tied, slower, costlier, marginal, or why it is out
    tokens_per_s: float | None
    step_ms: float | None
    peak_memory_bytes: int | None
    launches: int
    command: str
    world_size: int
    global_batch_size: int | None
    # Of a plan alone.
    tokens_per_s_range: list[float] | None = None
    step_ms_range: list[float] | None = None
    marginal: bool = False
    own: bool = False  # it is what --from names


@dataclass(frozen=True)
class Advice:
    measured: bool  # if not, every figure is an estimate
    command: str | None = None  # the winner's
    accuracy: str | None = None  # the winner's
    ranking: list[Placing] = field(default_factory=list)
    would_fit: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    export: str | None = None  # the command that prints the winner for a real job
    gain: float | None = None  # the winner's speed over that of what --from names
    changes: Settings | None = None  # the keys in which the winner differs from that


def nothing_fits(leanest: Candidate, remedies: list[str]) -> Advice:
    plan = leanest.plan
    needs = format_size(plan.peak_memory_bytes)
    note = (
        f"Nothing fits in {format_size(plan.usable_memory_bytes)} a rank. The leanest candidate for "
        f"{plan.world_size} rank(s) is estimated at {needs}: {' '.join(as_words(leanest.settings))}"
    )
    return Advice(measured=False, would_fit=[*remedies, f"{needs} of usable memory a rank"], notes=[note])


def make_placing(
    candidate: Candidate, goal: Goal, rate: float | None, rates: list[float] | None, **figures: Any
) -> Placing:
    plan = candidate.plan
    budget = make_budget(goal.tokens, rate, rates, plan.world_size, plan.hardware.get("price"))
    return Placing(
        settings=candidate.settings,
        command=goal.command(candidate),
        world_size=plan.world_size,
        global_batch_size=plan.global_batch_size,
        tokens_per_s=rate,
        tokens_per_s_range=rates,
        own=candidate is goal.own,
        **figures | asdict(budget),
    )


def from_plans(candidates: Sequence[Candidate], goal: Goal) -> Advice:
    sizes = sorted({each.plan.world_size for each in candidates})
    by_size = [[each for each in candidates if each.plan.world_size == size] for size in sizes]
    # Of two sizes that are as fast, the smaller is cheaper. Of two that are as cheap, the larger is faster.
    leaders = [min(_foremost(own, goal), key=lambda each: each.plan.peak_memory_bytes) for own in by_size]
    best = _foremost(leaders, goal)[0 if goal.objective == "speed" else -1]
    if not best.rate:
        return Advice(
            measured=False, notes=["The hardware lacks a rate, so its plans have no time to rank by."]
        )
    rows = max(2, _SHOWN_PLANS // len(sizes))  # of each size
    shown = [
        each
        for own, leader in zip(by_size, leaders, strict=True)
        for each in _led_by(leader, own, goal)[:rows]
    ]
    shown += [each for each in candidates if each is goal.own and each not in shown]
    shown = _led_by(best, shown, goal)
    ranking = [
        make_placing(
            each,
            goal,
            each.plan.tokens_per_s,
            each.plan.tokens_per_s_range,
            verdict=_planned_verdict(each, best, goal),
            step_ms=each.plan.step_ms,
            step_ms_range=(each.plan.compiled or each.plan.eager).step_ms_range,
            peak_memory_bytes=each.plan.peak_memory_bytes,
            marginal=each.plan.verdict == "marginal",
            launches=0,
        )
        for each in shown
    ]
    notes = [*_plan_notes(shown, goal), *_job_notes(shown, ranking[0], goal)]
    return Advice(False, ranking[0].command, "unchecked", ranking, notes=notes, export=goal.export(best))


def _foremost(candidates: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    """Those within a negligible distance of the best. A marginal one counts only if none fits."""
    safe = [each for each in candidates if each.plan.verdict == "fits"] or candidates
    highest = max(map(goal.score, safe))
    return [each for each in safe if goal.score(each) >= (1 - NEGLIGIBLE) * highest]


def _led_by(leader: Candidate, candidates: Sequence[Candidate], goal: Goal) -> list[Candidate]:
    return sorted(candidates, key=lambda each: (each is not leader, -goal.score(each)))


def _planned_verdict(candidate: Candidate, best: Candidate, goal: Goal) -> str:
    if candidate is best:
        return "winner"
    if candidate.plan.verdict != best.plan.verdict:
        return "marginal"
    if goal.score(candidate) >= (1 - TIED) * goal.score(best):
        return "tied"
    return "slower" if goal.objective == "speed" else "costlier"


def _plan_notes(shown: Sequence[Candidate], goal: Goal) -> list[str]:
    winner, by_cost = shown[0].plan, goal.objective == "cost"
    sizes = sorted({each.plan.world_size for each in shown})
    notes = [
        f"Ranked{' by cost' * by_cost} from the plan alone, for {', '.join(map(str, sizes))} x "
        f"{winner.hardware['name']}: every figure is an estimate, nothing was measured, and accuracy is "
        "unchecked. Estimates within 5% are tied, and of those within 2% of the "
        f"{'cheapest' if by_cost else 'fastest'}, the leanest wins.",
        *_mesh_notes(shown),
    ]
    if len(sizes) > 1:
        notes.append(
            f"Of world sizes within 2% of each other, the {'larger' if by_cost else 'smaller'} wins."
        )
    if any(each.settings.get("parallel.expert", "1") != "1" for each in shown):
        notes.append("A plan loads all experts evenly. A real router does not, which costs time and memory.")
    if too_few := [size for size in goal.starts if size not in sizes]:
        notes.append(
            f"Nothing fits on {max(too_few)} ranks"
            + ", so fewer were not searched" * (len(too_few) > 1)
            + "."
        )
    if any(each.plan.verdict == "marginal" for each in shown):
        outcome = (
            "No candidate has more room." if winner.verdict == "marginal" else "It wins only if none fits."
        )
        notes.append(
            "A marginal candidate reserves more than the usable memory, so it may slow down or run out of "
            f"memory. {outcome}"
        )
    notes += [f"Evidence for the speeds: {text}." for text in winner.rests_on]
    return notes + [f"The winner's range is wider since {text}." for text in winner.wider_because]


def _job_notes(shown: Sequence[Candidate], winner: Placing, goal: Goal) -> list[str]:
    """What the hours and the cost lack, and what the winner does to the training."""
    plan, notes = shown[0].plan, []
    if goal.tokens and not winner.hours:
        notes.append("The hours are unknown, since this model's speed is not one of tokens.")
    elif not winner.cost and (goal.tokens or plan.hardware.get("price") or goal.objective == "cost"):
        lacks = ["tokens=N"] * (not goal.tokens) + ["hardware.price=P"] * (not plan.hardware.get("price"))
        notes.append(f"To see the cost, add {' and '.join(lacks)}.")
    if plan.config["task"] != "train":
        return notes
    own, asked = plan.global_batch_size, goal.global_batches.get(plan.world_size)
    if asked and own != asked:
        notes.append(
            f"The winner changes the global batch from {asked:,} to {own:,} sequences a step. That changes "
            f"the training, and not only its speed. global_batch_size={asked} holds it."
        )
    elif len({each.plan.global_batch_size for each in shown}) > 1 or not asked:
        notes.append(
            f"The winner's global batch is {own:,} sequences a step. A candidate with another one changes "
            "the training, and not only its speed. global_batch_size=N holds it."
        )
    return notes


def _mesh_notes(shown: Sequence[Candidate]) -> list[str]:
    notes = []
    if any(each.ranks_a_batch > 1 for each in shown):
        notes.append("batch_size is for each data-parallel rank: tensor and context ranks share their batch.")
    if shown[0].plan.config.get("routing") == "balanced":
        notes.append(f"Every figure is with {FORCED_BALANCE}, which is not the model's own workload.")
    return notes


def from_trials(trials: Sequence[Measured], goal: Goal, memory_limit: int | None, root: Path) -> Advice:
    check = trials[0].results[-1]
    won = check and len(trials[0].results) > 1 and not trials[0].fault(memory_limit)
    ranking = [
        make_placing(
            trial.candidate,
            goal,
            trial.mean("tokens_per_s"),
            None,
            verdict=trial.fault(memory_limit) or _verdict(trial, trials[0] if won else None),
            step_ms=trial.mean("step_ms"),
            peak_memory_bytes=trial.peak_memory_bytes,
            launches=len(trial.results),
        )
        for trial in trials
    ]
    notes = ["Speeds are measured, of the compiled arm if there is one. Memory is the larger arm's."]
    if any(placing.verdict == "tied" for placing in ranking):
        notes.append("Tied candidates are within the noise between launches.")
    notes += _mesh_notes([trial.candidate for trial in trials])
    notes.append(f"The runs are in {root}")
    if not (won and check):
        return Advice(True, ranking=ranking, notes=["No candidate ran within the limits and passed.", *notes])
    notes += check.accuracy.notes if check.accuracy and check.verdict != "pass" else []
    notes += _job_notes([trial.candidate for trial in trials], ranking[0], goal)
    return Advice(
        True, ranking[0].command, check.status, ranking, notes=notes, export=goal.export(trials[0].candidate)
    )


def _verdict(trial: Measured, winner: Measured | None) -> str:
    if winner is None:
        return "unchecked"
    if trial is winner:
        return "winner"
    # The winner's second launch may have come out below another's only one.
    return "tied" if trial.rate > winner.rate or trial.ties_with(winner) else "slower"
