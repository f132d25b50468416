"""The verdict: each arm of the sharded model against the unsharded fp64 reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from distbench.accuracy import reference as plain
from distbench.accuracy.reference import Tensors, Trial
from distbench.accuracy.tolerance import (
    BLUNT_BASELINE_ERROR,
    Deviation,
    Finding,
    baseline_error,
    deviation,
    judge,
    judge_full_size_loss,
    judge_update,
)
from distbench.errors import first_line, is_out_of_memory
from distbench.jobs.job import Job
from distbench.results.record import Accuracy, Worst
from distbench.runtime import parallel
from distbench.runtime.compiler import Compiler
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import free_host_memory, release_memory
from distbench.tasks.train import Training, make_optimizer
from distbench.units import format_size, parse_size
from distbench.workload import Workload, build_model

_SHARE_OF_FREE_MEMORY = 0.8
_SHORT_LENGTH = 256
_NUDGE = 8 * torch.finfo(torch.float32).eps
_UPDATE_CHUNK = 2**22
_SCALE_HEADROOM = 8  # the check cannot skip a step that overflows in fp16, as training does


@dataclass
class Observed:
    """One arm on one rank."""

    deviations: dict[str, Deviation]
    settled: list[Finding]  # judged without the baseline
    tokens: list[list[int]] | None = None  # generated, with the model making its own choices


def check_accuracy(
    workload: Workload, ranks: Ranks, compiler: Compiler, job: Job, loss_scale: float
) -> Accuracy:
    scale = loss_scale / _SCALE_HEADROOM if workload.precision.scales_loss else 1.0
    notes: list[str] = []
    if workload.config.compile.dynamic:
        length = workload.config.lengths[1]
        workload = replace(workload, config=replace(workload.config, seq_len=length))
        notes.append(f"checked at length {length}, since the graphs were traced at another")
    job.step("eager")
    trial, reference = _largest_reference(Trial(workload, None, scale), ranks, notes)
    if trial is None:
        return Accuracy("unchecked", notes=notes)
    scope = "full" if trial.depth is None else "reduced"
    if _is_random(trial, ranks, notes):
        trial = replace(trial, in_eval_mode=True)
        if _is_random(trial, ranks, []):
            notes.append("two eager runs on one batch differ, even in eval mode")
            return Accuracy("eager_two_runs_differ", scope, notes=notes)  # type: ignore[arg-type]
        notes.append("checked in eval mode, since the model draws random numbers in training")
        reference.clear()
        reference = plain.run_reference(trial, ranks.rank, _memory_budget(workload, ranks))
    plain.average_gradients(reference, ranks)

    job.step("eager")
    baselines = [plain.run_baseline(trial, ranks, reference)]
    observed = _observe_arms(trial, ranks, compiler, job, reference)
    findings = _judge_arms(observed, baselines, workload)
    failed = any(finding.excess > 1 for arm in findings.values() for finding in arm)
    if workload.precision.products == torch.float32 and any(ranks.gather(failed)):
        # A ReLU or a router within rounding of its threshold may tip either way. Nudging the weights
        # both ways by a few units of rounding tips it in the baseline too.
        for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
            job.step("eager")
            baselines.append(plain.run_baseline(trial, ranks, reference, sign * _NUDGE, seed))
        findings = _judge_arms(observed, baselines, workload)
        notes.append("the baseline's error is the largest of five runs, four with weights nudged by 1e-6")
    reference.clear()
    if trial.depth is not None and "compiled" in findings:
        findings["compiled"] += _compare_at_full_size(replace(trial, workload=workload), ranks, compiler, job)
    accuracy = _verdict(findings, ranks, scope, notes)
    if (tokens := observed[workload.config.arms[-1]].tokens) is not None:
        accuracy.tokens_matching, accuracy.tokens_compared = _match_tokens(tokens, trial, ranks)
    accuracy.baseline_error = max(filter(None, ranks.gather(baseline_error(baselines[0]))), default=None)
    if accuracy.status == "pass" and (accuracy.baseline_error or 0) > BLUNT_BASELINE_ERROR:
        accuracy.status = "unchecked"
        notes.append(
            f"plain eager code is itself {accuracy.baseline_error:.0%} off fp64, so a fault could hide"
        )
    return accuracy


def _free_run(model: nn.Module, trial: Trial, ranks: Ranks, plain: bool) -> list[list[int]]:
    from distbench.measure.generation import free_run  # transformers takes seconds to import

    return free_run(model, trial.workload, trial.workload.step_batches(0, ranks.rank)[0], plain)


def _match_tokens(found: list[list[int]], trial: Trial, ranks: Ranks) -> tuple[int, int]:
    """(tokens that match unsharded eager generation in place, tokens compared), over all ranks."""
    pairs = list(zip(found, _free_run(plain.build_baseline(trial), trial, ranks, plain=True), strict=True))
    matching = sum(a == b for ours, theirs in pairs for a, b in zip(ours, theirs, strict=False))
    return sum(ranks.gather(matching)), sum(ranks.gather(sum(max(map(len, pair)) for pair in pairs)))


def _judge_arms(
    observed: dict[str, Observed], baselines: list[dict[str, Deviation]], workload: Workload
) -> dict[str, list[Finding]]:
    dtype = workload.precision.products
    return {arm: judge(seen.deviations, baselines, dtype) + seen.settled for arm, seen in observed.items()}


def _memory_budget(workload: Workload, ranks: Ranks) -> int:
    if workload.config.reference_memory:
        return parse_size(workload.config.reference_memory)
    release_memory(ranks.device)
    ranks.line_up()
    if ranks.device.type == "cuda":
        free = torch.cuda.mem_get_info(ranks.device)[0]
    else:
        free = free_host_memory() // ranks.local_size
    return int(_SHARE_OF_FREE_MEMORY * min(ranks.gather(free)))


def _twins(full: Trial) -> Iterator[Trial]:
    """Ever smaller: fewer layers first, then a smaller batch, since fp64 attention stores its scores."""
    config = full.workload.config
    rows = min(config.batch_size, 2 if full.workload.batches.kind == "image_text" else 1)
    length = config.seq_len if config.model.fixed_length else min(config.seq_len, _SHORT_LENGTH)
    small = replace(full.workload, config=replace(config, batch_size=rows, seq_len=length))
    yield full
    yield replace(full, depth=2)
    if small.config != config:
        yield replace(full, depth=2, workload=small)
    yield replace(full, depth=1, workload=small)


def _largest_reference(full: Trial, ranks: Ranks, notes: list[str]) -> tuple[Trial | None, Tensors]:
    memory = _memory_budget(full.workload, ranks)
    for trial in _twins(full):
        reference: Tensors = {}
        too_large, fault = False, None
        try:
            reference = plain.run_reference(trial, ranks.rank, memory)
        except Exception as error:  # the eager arm ran, so the fault is fp64's or the twin's
            too_large = is_out_of_memory(error)
            fault = None if too_large else first_line(error)
        outcomes = ranks.gather((too_large, fault))
        if faults := [fault for _, fault in outcomes if fault]:
            twin = "" if trial is full else " with fewer layers"
            notes.append(f"the model does not run in fp64{twin}: {faults[0]}")
            return None, {}
        if not any(too_large for too_large, _ in outcomes):
            if trial is not full:
                config = trial.workload.config
                notes.append(
                    f"the reference does not fit in {format_size(memory)}, so a twin was checked: "
                    f"{trial.depth} layer(s) a stack, batch {config.batch_size} x {config.seq_len}"
                )
            return trial, reference
        reference.clear()
        release_memory(ranks.device)
    notes.append(f"not even a one-layer reference fits in {format_size(memory)}")
    return None, {}


def _is_random(trial: Trial, ranks: Ranks, notes: list[str]) -> bool:
    had_dropout, differs = plain.find_randomness(trial, ranks.rank)
    if had_dropout and trial.workload.config.task == "train":
        notes.append("dropout is off for the check")
    return any(ranks.gather(differs))


def _build_steady(trial: Trial, ranks: Ranks, compiler: Compiler, depth: int | None) -> nn.Module:
    release_memory(ranks.device)
    model = build_model(trial.workload, ranks, compiler, depth)
    plain.steady(model, trial)
    return model


def _observe_arms(
    trial: Trial, ranks: Ranks, compiler: Compiler, job: Job, reference: Tensors
) -> dict[str, Observed]:
    workload = trial.workload
    model = _build_steady(trial, ranks, compiler, trial.depth)
    batches = workload.step_batches(0, ranks.rank)
    training = workload.config.task == "train"
    initial = [parallel.local(parameter).clone() for parameter in model.parameters()] if training else []
    observed = {}
    for arm in workload.config.arms:
        job.step(arm)
        if not training:
            with compiler.arm(arm):
                found = plain.infer_outputs(model, workload, batches[0], plain=False, reference=reference)
            deviations = {name: deviation(found[name], reference[name]) for name in reference.keys() & found}
            observed[arm] = Observed(deviations, [])
            if workload.config.task == "generate" and arm == workload.config.arms[-1]:
                with compiler.arm(arm):
                    observed[arm].tokens = _free_run(model, trial, ranks, plain=False)
            continue
        for parameter, value in zip(model.parameters(), initial, strict=True):
            parallel.local(parameter).copy_(value)
        task = Training(model, workload, trial.loss_scale)
        with compiler.arm(arm):
            loss = task.backward(batches)
        observed[arm] = _observe_training(task, loss, ranks, reference)
    return observed


def _observe_training(task: Training, loss: Tensor, ranks: Ranks, reference: Tensors) -> Observed:
    task.scaler.unscale_(task.optimizer)
    deviations = {"loss": deviation(loss, reference["loss"])}
    for name, weight in task.weights.items():
        if (exact := reference.get(f"gradient of {name}")) is not None:
            whole = parallel.whole_gradient(weight.grad, exact, task.model, ranks)
            deviations[f"gradient of {name}"] = deviation(whole, exact)
    # Adam's first step is the gradient's sign, which rounding flips wherever it is near zero. So each
    # update is held against the fp64 update from this arm's own gradient, which was judged above.
    before = {name: parallel.local(weight).clone() for name, weight in task.weights.items()}
    gradients = {
        name: w.grad if w.grad is None else parallel.local(w.grad) for name, w in task.weights.items()
    }
    task.update()
    updates = []
    for name, weight in task.weights.items():
        start = before.pop(name)
        expected = _exact_update(start, gradients.pop(name), task.workload)
        updates.append(judge_update(f"updated {name}", parallel.local(weight), expected, start))
    return Observed(deviations, updates)


def _exact_update(weight: Tensor, gradient: Tensor | None, workload: Workload) -> Tensor:
    device = "cpu" if weight.device.type == "mps" else weight.device
    exact = weight.to(device).double().contiguous()
    if gradient is not None:
        slopes = gradient.to_dense().flatten().split(_UPDATE_CHUNK)
        for chunk, slope in zip(exact.view(-1).split(_UPDATE_CHUNK), slopes, strict=True):
            chunk.grad = slope.to(device).double()
            make_optimizer([chunk], workload.config).step()
            chunk.grad = None
    return exact


def _compare_at_full_size(trial: Trial, ranks: Ranks, compiler: Compiler, job: Job) -> list[Finding]:
    workload = trial.workload
    model = _build_steady(trial, ranks, compiler, depth=None)
    batches = workload.step_batches(0, ranks.rank)
    losses = {}
    for arm in workload.config.arms:
        job.step(arm)
        with compiler.arm(arm):
            if workload.config.task == "train":
                # With backward, so that these are the very graphs that were timed.
                losses[arm] = Training(model, workload, trial.loss_scale).backward(batches).item()
                model.zero_grad()
            else:
                with torch.no_grad(), workload.precision.autocast(workload.device):
                    outputs = plain.output_tensors(model(**batches[0]))
                # A model without a loss stands for itself by the size of its outputs.
                stand_ins = [outputs["loss"]] if "loss" in outputs else outputs.values()
                losses[arm] = sum(output.float().norm().item() for output in stand_ins)
    return [judge_full_size_loss(losses["compiled"], losses["eager"], workload.precision.products)]


def _verdict(findings: dict[str, list[Finding]], ranks: Ranks, scope: str, notes: list[str]) -> Accuracy:
    names = {finding.tensor for arm in findings.values() for finding in arm}
    accuracy = Accuracy("pass", scope, len(names), failed_tensors=0, notes=notes)  # type: ignore[arg-type]
    if not all(ranks.gather(all(findings.values()))):
        accuracy.notes.append("the model gave nothing to compare")
        return replace(accuracy, status="fail_accuracy")
    worst_excess = -1.0
    for arm, own in findings.items():  # eager first: a fault that it shares is not the compiler's
        failed = {finding.tensor for finding in own if finding.excess > 1}
        by_rank = ranks.gather((max(own, key=lambda finding: finding.excess), failed))
        rank, (worst, _) = max(enumerate(by_rank), key=lambda entry: entry[1][0].excess)
        if worst.excess > worst_excess:
            worst_excess = worst.excess
            error, allowance = (
                value if math.isfinite(value) else None for value in (worst.error, worst.allowance)
            )
            accuracy.worst = Worst(worst.tensor, arm, rank, worst.measure, error, allowance)
        if worst.excess > 1:
            accuracy.status = "fail_accuracy"
            accuracy.stage = "sharding" if arm == "eager" else "compiling"
            accuracy.failed_tensors = len(set().union(*(failed for _, failed in by_rank)))
            break
    return accuracy
