"""One trial: a freshly built model under test against the reference, before and after a step.

Any part may raise Setback, on all ranks at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distbench.accuracy import reference as plain
from distbench.accuracy.observe import Leader, observe, task_for_check
from distbench.accuracy.reference import Reference, Trial
from distbench.accuracy.shards import whole_weights
from distbench.accuracy.tolerance import Deviations, Finding, Sketches, deviations, failures, is_exact, judge
from distbench.accuracy.update import judge_update
from distbench.compile.compiler import Compiler
from distbench.guard.job import Job
from distbench.measure.steps import Stepper
from distbench.parallel import strategy as parallel
from distbench.parallel.state import moved_state, restore_state, save_state
from distbench.runtime.attempts import attempt
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory
from distbench.workload.prepare import build_model
from distbench.workload.tasks.train import Training

T = TypeVar("T")
REFERENCE, MOVED_REFERENCE = "fp64", "fp64 after a step"
_NUDGE = 8 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Harness:
    ranks: Ranks
    compiler: Compiler
    job: Job

    def run(self, work: Callable[[], T], communicates: bool = False) -> T:
        """Runs one stage, and frees its models: hooks tie them into cycles."""
        self.job.step("eager")
        value = attempt(work, self.ranks, communicates)
        release_memory(self.ranks.device)
        return value


@dataclass(frozen=True)
class Judged:
    arm: str
    against: str
    findings: list[Finding]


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
    updates: dict[str, list[Finding]] = field(default_factory=dict)
    moved: tuple[Trial, Sketches] | None = None  # the eager arm again, after its step
    tokens: list[list[int]] | None = None  # generated, with the model making its own choices


@dataclass(frozen=True)
class Outcome:
    judged: list[Judged]
    nudged: bool  # the baseline ran again, with its weights nudged
    tokens: list[list[int]] | None
    tipped: int = 0  # tensors of the compiled arm that failed on the first batch alone


def make_yardstick(trial: Trial, reference: Reference, harness: Harness) -> Yardstick:
    ranks = harness.ranks
    tokens_a_rank = sum(ranks.gather(sum(reference.tokens))) / ranks.world_size or 1.0
    exact = plain.mean_over_ranks(reference.sketches, ranks, tokens_a_rank)
    yardstick = Yardstick(
        trial, exact, [tokens / tokens_a_rank for tokens in reference.tokens], reference.leader
    )
    _add_baseline(yardstick, harness)
    return yardstick


def judge_trial(trial: Trial, arms: Sequence[str], yardstick: Yardstick, harness: Harness) -> Outcome:
    """`trial` may differ from the yardstick's in what the plain model does not have, such as sharding."""
    seen = harness.run(partial(_run_arms, trial, arms, yardstick.leader, harness), communicates=True)
    findings = _judge(seen.sketches, yardstick, harness)
    judged = [Judged(arm, REFERENCE, findings[arm] + seen.updates.get(arm, [])) for arm in arms]
    nudged = len(yardstick.baselines) > 1
    if seen.moved and not any(harness.ranks.gather(failures(judged[0].findings))):
        moved, sketches = seen.moved
        later = _fresh_yardstick(moved, harness)
        judged.insert(
            1, Judged("eager", MOVED_REFERENCE, _judge({"eager": sketches}, later, harness)["eager"])
        )
        nudged |= len(later.baselines) > 1
    return Outcome(judged, nudged, seen.tokens)


def forgive_tips(trial: Trial, outcome: Outcome, harness: Harness) -> Outcome:
    """Gives a compiled arm that fails in half precision two more batches, at the same tolerance.

    It rounds otherwise than the baseline, and so may send a token to another expert. That spoils a few
    gradients of one batch, whereas a fault spoils the same ones in all.
    """
    *others, last = outcome.judged

    def fails(findings: list[Finding]) -> bool:
        return any(harness.ranks.gather(bool(failures(findings))))

    half = trial.workload.precision.products != torch.float32
    if not half or last.arm != "compiled" or fails([f for each in others for f in each.findings]):
        return outcome
    findings = last.findings
    for step in (1, 2):
        if not fails(findings):
            break
        other = replace(trial, step=step)
        [again] = judge_trial(other, ["compiled"], _fresh_yardstick(other, harness), harness).judged
        passed = {finding.tensor: finding for finding in again.findings if finding.excess <= 1}
        findings = [passed.get(f.tensor, f) if 1 < f.excess < math.inf else f for f in findings]
    if fails(findings):
        return outcome
    tipped = set().union(*harness.ranks.gather(failures(last.findings)))
    return replace(outcome, judged=[*others, replace(last, findings=findings)], tipped=len(tipped))


def _fresh_yardstick(trial: Trial, harness: Harness) -> Yardstick:
    return make_yardstick(
        trial, harness.run(partial(plain.run_reference, trial, harness.ranks.rank)), harness
    )


def match_tokens(found: list[list[int]], trial: Trial, harness: Harness) -> tuple[int, int]:
    """(tokens that match unsharded eager generation in place, tokens compared), over all ranks."""
    ranks = harness.ranks
    wanted = harness.run(lambda: _free_run(plain.build_baseline(trial), trial, ranks.rank, plain=True))
    pairs = list(zip(found, wanted, strict=True))
    matching = sum(a == b for ours, theirs in pairs for a, b in zip(ours, theirs, strict=False))
    return sum(ranks.gather(matching)), sum(ranks.gather(sum(max(map(len, pair)) for pair in pairs)))


def _add_baseline(yardstick: Yardstick, harness: Harness, nudge: float = 0.0, seed: int = 0) -> None:
    arguments = (yardstick.trial, harness.ranks.rank, yardstick.shares, yardstick.leader, nudge, seed)
    found = plain.mean_over_ranks(harness.run(partial(plain.run_baseline, *arguments)), harness.ranks, 1.0)
    yardstick.baselines.append(deviations(found, yardstick.exact))


def _judge(by_arm: dict[str, Sketches], yardstick: Yardstick, harness: Harness) -> dict[str, list[Finding]]:
    dtype = yardstick.trial.workload.precision.products

    def judge_arm(arm: str) -> list[Finding]:
        findings = judge(deviations(by_arm[arm], yardstick.exact), yardstick.baselines, dtype)
        # Rounding tips an argmax or a router's counts. The eager arm rounds as the baseline does, and the
        # compiled one meets it in these on the timed graphs, where there are further looks.
        return [finding for finding in findings if arm == "eager" or not is_exact(finding.tensor)]

    findings = {arm: judge_arm(arm) for arm in by_arm}
    failed = any(harness.ranks.gather(any(map(failures, findings.values()))))
    if not failed or dtype != torch.float32 or len(yardstick.baselines) > 1:
        return findings
    # A ReLU or a router within rounding of its threshold may tip either way. Nudging the weights
    # both ways by a few units of rounding tips it in the baseline too.
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        _add_baseline(yardstick, harness, sign * _NUDGE, seed)
    return {arm: judge_arm(arm) for arm in by_arm}


def _run_arms(trial: Trial, arms: Sequence[str], leader: Leader, harness: Harness) -> _Seen:
    workload, ranks, seen = trial.workload, harness.ranks, _Seen()
    model = build_model(workload, ranks, harness.compiler, trial.depth)
    plain.steady(model, trial)
    if isinstance(model, DistributedDataParallel):
        model.broadcast_buffers = False  # each rank's reference knows only its own
    state, batches = save_state(model), trial.batches(ranks.rank)
    trained = {name: p for name, p in parallel.plain_parameters(model).items() if p.requires_grad}
    initial = {
        name: parallel.local(p).clone() for name, p in trained.items() if workload.config.task == "train"
    }

    def run_arm(arm: str) -> None:
        parallel.reshard(model)
        for name, value in initial.items():
            parallel.local(trained[name]).copy_(value)
        task = task_for_check(model, workload, trial.loss_scale)
        stepper = Stepper(task, workload, ranks, harness.compiler, harness.job)
        seen.sketches[arm] = observe(stepper, arm, batches, state, leader)
        if isinstance(task, Training):
            seen.updates[arm] = judge_update(task, initial)
            if arm == "eager":
                task.optimizer.state.clear()  # which makes room for the whole weights
                moved = replace(trial, weights=whole_weights(task, ranks), state=moved_state(model, state))
                seen.moved = moved, observe(stepper, arm, batches, save_state(model), leader)
                model.zero_grad()

    for arm in arms:
        run_arm(arm)
    if workload.config.task == "generate":
        restore_state(model, state)
        with harness.compiler.arm(arms[-1]):
            seen.tokens = _free_run(model, trial, ranks.rank, plain=False)
    return seen


def _free_run(model: nn.Module, trial: Trial, rank: int, plain: bool) -> list[list[int]]:
    from distbench.measure.generation import free_run  # transformers takes seconds to import

    return free_run(model, trial.workload, trial.batches(rank)[0], plain)
