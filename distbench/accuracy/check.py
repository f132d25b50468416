"""The accuracy check, top to bottom: first the timed graphs, then the largest reference that fits."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from distbench.accuracy import reference as plain
from distbench.accuracy.blame import advice_on_compiling, blame
from distbench.accuracy.reference import Trial
from distbench.accuracy.sketch import forget_signs
from distbench.accuracy.timed import Comparison, compare_arms, judge_timed_losses
from distbench.accuracy.tolerance import BLUNT_BASELINE_ERROR, typical_error
from distbench.accuracy.trial import (
    MOVED_REFERENCE,
    Judged,
    TrialResult,
    Yardstick,
    forgive_tips,
    judge_trial,
    make_yardstick,
    match_tokens,
)
from distbench.accuracy.verdict import describe, find_worst, names_of
from distbench.common.units import format_size, parse_size
from distbench.errors import is_out_of_memory
from distbench.measure.steps import Harness
from distbench.results.record import Accuracy, Arm
from distbench.runtime.attempts import Setback, attempt
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import (
    collecting_only_what_is_new,
    free_host_memory,
    has_glibc,
    keeping_freed_memory,
    release_memory,
)
from distbench.workload.assemble import make_skeleton, parameter_shapes
from distbench.workload.tasks import make_task
from distbench.workload.workload import Workload

_SHARE_OF_FREE_MEMORY = 0.8
_SHORT_LENGTH = 256
_SCALE_HEADROOM = 8  # the check cannot skip a step that overflows in fp16, as training does
_TIMED, _WITHOUT_DROPOUT = "eager on the timed model", "eager on the timed model without dropout"


@dataclass
class Check:
    """A check in progress. `accuracy` is at all times what may be stored if it goes no further."""

    workload: Workload
    harness: Harness
    step: int = 0  # the last whose batches the timed model has seen
    accuracy: Accuracy = field(default_factory=lambda: Accuracy("unchecked"))
    judged: list[Judged] = field(default_factory=list)  # on the timed model
    timed_graphs_judged: bool = False

    @classmethod
    def after(cls, workload: Workload, harness: Harness, loss_scale: float, steps: int) -> "Check":
        """Begins the check of a model that has taken that many steps, and settled on that loss scale."""
        safe = loss_scale / _SCALE_HEADROOM if workload.precision.scales_loss else 1.0
        return cls(replace(workload, loss_scale=safe), harness, steps - 1)


def check_timed_model(check: Check, model: nn.Module, arms: dict[str, Arm]) -> bool:
    """Holds the compiled arm against the eager one. Returns whether the model can still be used."""
    accuracy, harness, config = check.accuracy, check.harness, check.workload.config
    if not config.accuracy:
        accuracy.notes.append("accuracy=false")
        return True
    harness.progress.phase("checking accuracy")
    if "compiled" not in config.arms:
        return True

    def compare() -> Comparison:
        return compare_arms(make_task(model, check.workload), harness, check.step)

    what, usable = "the timed graphs against eager", True
    try:
        graphs = harness.compiler.graphs
        # Any other error is one of the graphs that were timed, and so is the run's.
        comparison = attempt(compare, harness.ranks, communicates=True, tolerated=is_out_of_memory)
        if any(harness.ranks.gather(harness.compiler.graphs > graphs)):
            accuracy.not_checked.append(
                "some of the timed graphs: on the check's batch, others were compiled"
            )
        _record(check, comparison, what, _TIMED)
        accuracy.timed_tensors = len(names_of(comparison.readings))
        if comparison.other_masks and plain.switch_off_dropout(model):
            what = "compiled graphs without dropout against eager"
            _record(check, attempt(compare, harness.ranks, communicates=True), what, _WITHOUT_DROPOUT)
    except Setback as setback:
        accuracy.not_checked.append(f"{what}: {setback}")
        usable = False
    _check_timed_losses(check, arms)
    _settle(check, check.judged)
    return usable


def check_against_reference(check: Check) -> None:
    """Ends the check. It builds its own models, so the timed one must be gone."""
    accuracy, workload = check.accuracy, check.workload
    if workload.config.compile.dynamic:
        length = workload.config.lengths[1]
        workload = replace(workload, config=replace(workload.config, seq_len=length))
        accuracy.notes.append(f"the reference has length {length}, since the graphs were traced at another")
    full = Trial(workload, None, _memory_budget(workload, check.harness.ranks))
    quick = [replace(full, keeps_memory=True)] if workload.device.type == "cpu" and has_glibc() else []
    for trial in (*quick, *_twins(full)):
        try:
            with (
                collecting_only_what_is_new(),
                keeping_freed_memory() if trial.keeps_memory else nullcontext(),
            ):
                _run_trial(check, trial)
            break
        except Setback as setback:
            if not setback.out_of_memory:
                _give_up(
                    accuracy, f"the check{'' if trial.depth is None else ' of a twin'} broke off: {setback}"
                )
                break
        release_memory(workload.device)
    else:
        _give_up(accuracy, f"not even a one-layer reference fits in {format_size(full.memory)}")
    if accuracy.stage == "compiling":
        accuracy.notes.append(advice_on_compiling(workload.config))
    forget_signs()


def _check_timed_losses(check: Check, arms: dict[str, Arm]) -> None:
    losses = [[loss for loss in arm.losses if loss is not None] for arm in arms.values()]
    if len(losses) < 2 or not losses[0]:
        return
    if readings := judge_timed_losses(*losses):
        check.judged.append(Judged("compiled", "eager in the timed steps", readings))
        check.accuracy.checked.append("the arms' timed losses against each other")
    else:
        check.accuracy.not_checked.append(
            "the arms' timed losses against each other: that needs steps=3 or more"
        )


def _record(check: Check, comparison: Comparison, what: str, against: str) -> None:
    accuracy, ranks, config = check.accuracy, check.harness.ranks, check.workload.config
    check.judged.append(Judged("compiled", against, comparison.readings))
    noise = max(filter(None, ranks.gather(comparison.noise)), default=None)
    lengths = f" and lengths {', '.join(map(str, config.lengths))}" if len(config.lengths) > 1 else ""
    trained = ", after training" if config.trains else ""
    accuracy.checked.append(f"{what}, at full size{lengths}{trained}: {describe(comparison.readings)}")
    if comparison.other_masks:
        accuracy.not_checked.append(
            f"small errors in {what.removesuffix(' against eager')}: the arms draw other random numbers, "
            f"so they were compared only within the {noise or 0:.0%} that eager code differs from itself"
        )
    else:
        accuracy.timed_noise = noise
        if noise and noise > BLUNT_BASELINE_ERROR:
            accuracy.not_checked.append(
                f"small errors at full size: rounding alone moves eager code by {noise:.0%}"
            )
    if names := set().union(*ranks.gather(comparison.not_finite)):
        accuracy.not_checked.append(
            f"{len(names)} tensor(s) that are not finite in the eager arm, as {min(names)}"
        )
    check.timed_graphs_judged |= bool(comparison.readings) and (comparison.other_masks or (noise or 0) < 1)


def _settle(check: Check, judged: list[Judged]) -> tuple[Judged, set[str]] | None:
    """Makes the first failure the verdict. Eager comes first, so that the compiler is not blamed for it."""
    failure = find_worst(check.accuracy, judged, check.harness.ranks)
    if failure:
        check.accuracy.status, check.accuracy.failed_tensors = "fail_accuracy", len(failure[1])
        check.accuracy.stage = "compiling" if failure[0].arm == "compiled" else "step"
    return failure


def _give_up(accuracy: Accuracy, reason: str) -> None:
    accuracy.not_checked.append("either arm against fp64")
    accuracy.notes.append(reason)


def _memory_budget(workload: Workload, ranks: Ranks) -> int:
    release_memory(ranks.device)
    if workload.config.reference_memory:
        return parse_size(workload.config.reference_memory)
    ranks.barrier()
    if ranks.device.type == "cuda":
        free = torch.cuda.mem_get_info(ranks.device)[0]
    else:
        free = free_host_memory() // ranks.local_size
    return int(_SHARE_OF_FREE_MEMORY * min(ranks.gather(free)))


def _twins(full: Trial) -> list[Trial]:
    """Ever smaller: fewer layers first, then fewer rows, and a shorter length last."""
    config, model = full.workload.config, full.workload.config.model
    rows = min(config.rows, 2 if full.workload.batches.kind == "image_text" else 1)
    short = (
        config.seq_len if model.fixed_length else min(config.seq_len, max(_SHORT_LENGTH, model.min_seq_len))
    )
    short = min(config.seq_len, short + -short % full.workload.split.length_multiple)
    sizes = [(2, config.rows, config.seq_len)]
    if (pattern := full.workload.layout.pattern) and 2 < pattern.span < pattern.depth:
        sizes.insert(0, (pattern.span, config.rows, config.seq_len))  # a layer of each kind
    sizes += [(depth, rows, length) for length in (config.seq_len, short) for depth in (2, 1)]
    return [full] + [
        replace(
            full,
            depth=depth,
            workload=replace(full.workload, config=replace(config, batch_size=rows, seq_len=length)),
        )
        for depth, rows, length in dict.fromkeys(sizes)
    ]


def _run_trial(check: Check, trial: Trial) -> None:
    """Touches the verdict only once no Setback can come any more."""
    accuracy, harness = check.accuracy, check.harness
    if trial.depth and trial.workload.config.lora.rank:  # a twin's last block may gain adapters
        shapes = parameter_shapes(make_skeleton(trial.workload, trial.depth, to_check=True)[0].module)
        trial = replace(trial, workload=replace(trial.workload, parameter_shapes=shapes))
    try:
        if trial.keeps_memory:
            trial = harness.run(partial(plain.with_initial_weights, trial))
        reference = harness.run(partial(plain.run_reference, trial))
    except Setback as setback:  # the eager arm ran, so the fault is fp64's or the twin's
        raise replace(setback, cause=f"the model does not run in fp64: {setback.cause}") from None
    had_dropout, is_random = _find_randomness(trial, harness)
    if is_random:
        trial = replace(trial, in_eval_mode=True)
        if _find_randomness(trial, harness)[1]:
            if accuracy.status != "fail_accuracy":
                accuracy.status, accuracy.scope = "eager_two_runs_differ", _scope(trial)
            _give_up(accuracy, "two eager runs on one batch differ, even in eval mode")
            return
        reference = harness.run(partial(plain.run_reference, trial))
    yardstick = make_yardstick(trial, reference, harness)
    outcome = forgive_tips(trial, judge_trial(trial, trial.workload.config.arms, yardstick, harness), harness)
    if outcome.tokens is not None:
        accuracy.tokens_matching, accuracy.tokens_compared = match_tokens(outcome.tokens, trial, harness)
    _describe_trial(check, trial, outcome, had_dropout)
    _conclude(check, trial, outcome, yardstick)


def _find_randomness(trial: Trial, harness: Harness) -> tuple[bool, bool]:
    had_dropout, differs = harness.run(partial(plain.find_randomness, trial))
    return had_dropout, any(harness.ranks.gather(differs))


def _scope(trial: Trial) -> Literal["full", "reduced"]:
    return "full" if trial.depth is None else "reduced"


def _describe_trial(check: Check, trial: Trial, outcome: TrialResult, had_dropout: bool) -> None:
    accuracy, config = check.accuracy, trial.workload.config
    accuracy.scope = _scope(trial)
    accuracy.tensors = len(names_of(reading for each in outcome.judged for reading in each.readings))
    twin = f"{trial.depth} layer(s) a stack, batch {config.rows} x {config.seq_len}"
    where = "at full size" if trial.depth is None else "on the twin only"
    arms = "both arms" if len(config.arms) > 1 else "the eager arm"
    checked = [f"{arms} against unsharded fp64, {where}: {describe(outcome.judged[0].readings)}"]
    checked += [
        f"the eager arm against it again after a step: {describe(each.readings)}"
        for each in outcome.judged
        if each.against == MOVED_REFERENCE
    ]
    accuracy.checked[:0] = checked
    if trial.depth is not None:
        accuracy.notes.append(
            f"the reference does not fit in {format_size(trial.memory)}, so a twin was checked: {twin}"
        )
        accuracy.not_checked.insert(
            0,
            "the full size against fp64, so an error that both arms share shows only if the twin has it"
            if len(config.arms) > 1
            else "anything at full size, since compile=none leaves no second arm to compare",
        )
        if (pattern := trial.workload.layout.pattern) and trial.depth < pattern.span:
            accuracy.not_checked.insert(
                1, f"some kinds of layer against fp64: it takes {pattern.span} to have each"
            )
    if trial.in_eval_mode:
        accuracy.notes.append(
            "the reference is in eval mode, since the model draws random numbers in training"
        )
        accuracy.not_checked.append("training mode against fp64")
    elif had_dropout and config.trains:
        everywhere = config.accuracy == "only"
        accuracy.not_checked.append(
            "dropout, which accuracy=only switches off" if everywhere else "dropout against fp64"
        )
    if outcome.tipped:
        whose = "the split model" if trial.workload.split.axes else "the compiled arm"
        accuracy.notes.append(
            f"{outcome.tipped} tensor(s) of {whose} were off on the first batch and right on "
            "another, as when rounding tips a router"
        )
    if outcome.nudged and trial.workload.precision.products != torch.float32:
        accuracy.notes.append(
            "the baseline's error is the larger of two: example by example, and on whole rows"
        )
    elif outcome.nudged:
        accuracy.notes.append(
            "the baseline's error is the largest of five runs, four with weights nudged by 1e-6"
        )


def _conclude(check: Check, trial: Trial, outcome: TrialResult, yardstick: Yardstick) -> None:
    accuracy, ranks = check.accuracy, check.harness.ranks
    accuracy.baseline_error = max(
        filter(None, ranks.gather(typical_error(yardstick.baselines[0]))), default=None
    )
    if failure := _settle(check, outcome.judged + check.judged):
        if failure[0] in outcome.judged:
            accuracy.stage, advice = blame(trial, failure[0].arm, failure[1], yardstick, check.harness)
            accuracy.notes += advice
        return
    accuracy.failed_tensors = 0
    if not all(ranks.gather(bool(outcome.judged[0].readings))):
        accuracy.status = "fail_accuracy"
        accuracy.notes.append("the model gave nothing to compare")
    elif (accuracy.baseline_error or 0) > BLUNT_BASELINE_ERROR:
        accuracy.notes.append(
            f"plain eager code is itself {accuracy.baseline_error:.0%} off fp64, so a fault could hide"
        )
    elif (
        trial.depth is not None and "compiled" in trial.workload.config.arms and not check.timed_graphs_judged
    ):
        accuracy.notes.append("only the twin was judged, and none of the graphs that were timed")
    else:
        accuracy.status = "pass"
