"""One trial: a freshly built model under test against the reference, before and after a step.

Any part may raise Setback, on all ranks at once.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from distbench.accuracy import reference as plain
from distbench.accuracy.norm import judge_against_reference
from distbench.accuracy.observe import observe
from distbench.accuracy.reference import Reference, Trial
from distbench.accuracy.shards import whole_weights
from distbench.accuracy.tolerance import (
    Deviations,
    Reading,
    Sketches,
    deviations,
    failures,
    is_exact,
    judge,
    kind_of,
)
from distbench.accuracy.update import judge_update
from distbench.measure.steps import Harness
from distbench.parallel.state import State
from distbench.parallel.strategy import local
from distbench.workload.assemble import build_model
from distbench.workload.tasks import make_task
from distbench.workload.tasks.task import Leader
from distbench.workload.tasks.train import Training

REFERENCE, MOVED_REFERENCE = "fp64", "fp64 after a step"
# A small batch of a split mixture tips in about two cases of five.
_FURTHER_BATCHES, _BATCHES_WHEN_SPLIT = 2, 8
_NUDGE = 8 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Judged:
    arm: str
    against: str
    readings: list[Reading]


@dataclass
class Yardstick:
    """The exact answer at one set of weights, and how far plain eager code is from it."""

    trial: Trial
    exact: Sketches
    shares: list[float]  # of each micro-batch in the loss
    leader: Leader
    baselines: list[Deviations] = field(default_factory=list)


@dataclass
class _Seen:
    """What the model under test gave."""

    sketches: dict[str, Sketches] = field(default_factory=dict)  # by arm
    updates: dict[str, list[Reading]] = field(default_factory=dict)
    norms: dict[str, float] = field(default_factory=dict)  # of all gradients, if the run clips them
    moved: tuple[Trial, Sketches] | None = None  # the eager arm again, after its step
    tokens: list[list[int]] | None = None  # generated, with the model making its own choices


@dataclass(frozen=True)
class TrialResult:
    judged: list[Judged]
    nudged: bool  # the baseline ran again: in fp32 with its weights nudged, and else on whole rows
    tokens: list[list[int]] | None
    tipped: int = 0  # tensors that failed on the first batch, and passed on another


def make_yardstick(trial: Trial, reference: Reference, harness: Harness) -> Yardstick:
    mesh = trial.workload.strategy.mesh
    tokens_a_rank = sum(harness.ranks.gather(sum(reference.tokens))) / harness.ranks.world_size or 1.0
    exact = plain.mean_over_ranks(reference.sketches, mesh, tokens_a_rank)
    yardstick = Yardstick(
        trial, exact, [tokens / tokens_a_rank for tokens in reference.tokens], reference.leader
    )
    _add_baseline(yardstick, harness)
    return yardstick


def judge_trial(trial: Trial, arms: Sequence[str], yardstick: Yardstick, harness: Harness) -> TrialResult:
    """`trial` may differ from the yardstick's in what the plain model does not have, such as sharding."""
    seen = harness.run(partial(_run_arms, trial, arms, yardstick.leader, harness), communicates=True)
    readings = _judge(seen.sketches, yardstick, harness)
    elements = {name: math.prod(each.shape) for name, each in yardstick.exact.items()}
    for arm, norm in seen.norms.items():
        readings[arm].append(judge_against_reference(norm, yardstick.baselines[0], elements))
    judged = [Judged(arm, REFERENCE, readings[arm] + seen.updates.get(arm, [])) for arm in arms]
    nudged = len(yardstick.baselines) > 1
    if seen.moved and not any(harness.ranks.gather(failures(judged[0].readings))):
        moved, sketches = seen.moved
        later = _fresh_yardstick(moved, harness)
        judged.insert(
            1, Judged("eager", MOVED_REFERENCE, _judge({"eager": sketches}, later, harness)["eager"])
        )
        nudged |= len(later.baselines) > 1
    return TrialResult(judged, nudged, seen.tokens)


def forgive_tips(trial: Trial, outcome: TrialResult, harness: Harness) -> TrialResult:
    """Gives an arm that fails in half precision more batches, at the same tolerance.

    A compiled or a split arm rounds otherwise than the baseline, and so may send a token to another expert.
    That spoils a few gradients of one batch, whereas a fault spoils the same ones in all.
    """
    workload, judged = trial.workload, {(each.arm, each.against): each for each in outcome.judged}

    def unsettled() -> list[str]:
        arms = {each.arm for each in judged.values() if failures(each.readings)}
        if (
            workload.config.trains and ("eager", MOVED_REFERENCE) not in judged
        ):  # it waits for a batch that passes
            arms.add("eager")
        arms = arms.union(*harness.ranks.gather(arms))
        return [arm for arm in workload.config.arms if arm in arms]

    arms = unsettled()
    if workload.precision.products == torch.float32 or ("eager" in arms and not workload.split.axes):
        return outcome
    for step in range(1, 1 + (_BATCHES_WHEN_SPLIT if workload.split.axes else _FURTHER_BATCHES)):
        if not arms:
            break
        other = replace(trial, step=step)
        for again in judge_trial(other, arms, _fresh_yardstick(other, harness), harness).judged:
            passed = {reading.tensor: reading for reading in again.readings if reading.excess <= 1}
            so_far = judged.get((again.arm, again.against), again).readings
            readings = [passed.get(r.tensor, r) if 1 < r.excess < math.inf else r for r in so_far]
            judged[again.arm, again.against] = replace(again, readings=readings)
        arms = unsettled()
    if arms:
        return outcome
    tipped = set().union(
        *harness.ranks.gather(set().union(*(failures(each.readings) for each in outcome.judged)))
    )
    in_order = sorted(judged.values(), key=lambda each: each.arm != "eager")
    return replace(outcome, judged=in_order, tipped=len(tipped))


def _fresh_yardstick(trial: Trial, harness: Harness) -> Yardstick:
    return make_yardstick(trial, harness.run(partial(plain.run_reference, trial)), harness)


def match_tokens(found: list[list[int]], trial: Trial, harness: Harness) -> tuple[int, int]:
    """Counts the tokens that match unsharded eager generation in place, and those compared, on all ranks."""
    ranks, batch = harness.ranks, trial.batches()[0]
    wanted = harness.run(
        lambda: make_task(plain.build_baseline(trial), trial.workload).free_run(batch, plain=True)
    )
    pairs = list(zip(found, wanted, strict=True))
    matching = sum(a == b for ours, theirs in pairs for a, b in zip(ours, theirs, strict=False))
    by_rank = ranks.gather((matching, sum(max(map(len, pair)) for pair in pairs)))
    matched, compared = zip(*by_rank[:: trial.workload.strategy.mesh.ranks_a_batch], strict=True)
    return sum(matched), sum(compared)


def _add_baseline(yardstick: Yardstick, harness: Harness, nudge: float = 0.0, seed: int = 0) -> None:
    trial = yardstick.trial
    own = harness.run(partial(plain.run_baseline, trial, yardstick.shares, yardstick.leader, nudge, seed))
    found = plain.mean_over_ranks(own, trial.workload.strategy.mesh, 1.0)
    yardstick.baselines.append(deviations(found, yardstick.exact))


def _add_noise_of_whole_rows(yardstick: Yardstick, harness: Harness) -> None:
    """A kernel that sums a gradient in half precision rounds more over a batch than over one example.

    The plain model shows how much, on whole rows and against fp64 on whole rows. The run's packing has no
    part in that, so a fault in it cannot pass for noise.
    """
    [own] = yardstick.baselines
    [rows] = _fresh_yardstick(replace(yardstick.trial, whole_rows=True), harness).baselines
    resolved = (name for name, each in rows.items() if kind_of(name) == "gradient" and each.error < each.size)
    yardstick.baselines.append({name: rows[name].at_size(own[name].size) for name in resolved})


def _judge(by_arm: dict[str, Sketches], yardstick: Yardstick, harness: Harness) -> dict[str, list[Reading]]:
    dtype = yardstick.trial.workload.precision.products

    def judge_arm(arm: str) -> list[Reading]:
        readings = judge(deviations(by_arm[arm], yardstick.exact), yardstick.baselines, dtype)
        # Rounding tips an argmax or a router's counts. The eager arm rounds as the baseline does, and the
        # compiled one meets it in these on the timed graphs, where there are further looks.
        return [reading for reading in readings if arm == "eager" or not is_exact(reading.tensor)]

    readings = {arm: judge_arm(arm) for arm in by_arm}
    failed = any(harness.ranks.gather(any(map(failures, readings.values()))))
    if not failed or len(yardstick.baselines) > 1:
        return readings
    if dtype != torch.float32:
        workload = yardstick.trial.workload
        if not (workload.batches.ragged and workload.config.trains):
            return readings
        _add_noise_of_whole_rows(yardstick, harness)
        return {arm: judge_arm(arm) for arm in by_arm}
    # A ReLU or a router within rounding of its threshold may tip either way. Nudging the weights
    # both ways by a few units of rounding tips it in the baseline too.
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        _add_baseline(yardstick, harness, sign * _NUDGE, seed)
    return {arm: judge_arm(arm) for arm in by_arm}


def _run_arms(trial: Trial, arms: Sequence[str], leader: Leader, harness: Harness) -> _Seen:
    workload, strategy, seen = trial.workload, trial.workload.strategy, _Seen()
    model = build_model(workload, harness.compiler, trial.depth, to_check=True)
    plain.steady(model, trial)
    strategy.keep_buffers_apart(model)  # each rank's reference knows only its own
    state, batches = State(model, strategy), trial.batches()
    trained = {name: p for name, p in strategy.parameters(model).items() if p.requires_grad}
    initial = {name: local(p).clone() for name, p in trained.items() if workload.config.trains}

    def run_arm(arm: str) -> None:
        strategy.reshard(model)
        for name, value in initial.items():
            local(trained[name]).copy_(value)
        task = make_task(model, workload)
        # As in a timed step, so that a weight which moves too early shows in the gradients.
        with task.updating_early(keep_gradients=True) if isinstance(task, Training) else nullcontext():
            seen.sketches[arm] = observe(task, harness, arm, batches, state, leader)
        if isinstance(task, Training):
            seen.updates[arm] = judge_update(task, initial)
            if task.grad_norm is not None:
                seen.norms[arm] = task.grad_norm.item()
            if arm == "eager":
                task.optimizer.state.clear()  # which makes room for the whole weights
                moved = replace(trial, weights=whole_weights(task), state=state.moved())
                seen.moved = moved, observe(task, harness, arm, batches, State(model, strategy), leader)
                model.zero_grad()

    for arm in arms:
        run_arm(arm)
    if workload.config.generates:
        state.restore()
        with harness.compiler.arm(arms[-1]):
            seen.tokens = make_task(model, workload).free_run(batches[0], plain=False)
    return seen
