"""The benchmark, top to bottom. It alone writes figures into the result."""

from dataclasses import asdict
from functools import partial

from torch import nn

from distbench.accuracy.check import Check, check_against_reference, check_timed_model
from distbench.accuracy.reference import switch_off_dropout
from distbench.compile.compiler import compiling
from distbench.config.schema import Config
from distbench.measure import (
    counting,
    diagnosis,
    findings,
    flops,
    idle,
    memory,
    peak,
    profile,
    quality,
    remarks,
    timing,
)
from distbench.measure.steps import Harness, Stepper
from distbench.models.weights import seed_everything
from distbench.recipe.apply import tuned_process
from distbench.results.progress import Run
from distbench.runtime import attempts, environment, precision, resources
from distbench.runtime.ranks import Ranks
from distbench.transforms import attention
from distbench.workload import auto_batch, digests, prepare, tasks
from distbench.workload.workload import Workload


def benchmark(config: Config, ranks: Ranks, run: Run) -> None:
    """Fills run.result on every rank. The caller turns what this raises into a status."""
    result = run.result
    result.environment |= environment.describe_environment(ranks)
    precision.switch_off_tf32()
    workload = _prepare(config, ranks, run)
    config = workload.config

    blocks, routes = len(workload.layout.blocks), config.parallel.expert > 1
    with compiling(config.compile, blocks, config.model.eager_random, routes) as compiler:
        try:
            check = _use_timed_model(workload, Harness(ranks, compiler, run), run)
            if config.accuracy:
                check_against_reference(check)
        except attempts.Stranded:  # the figures are taken, so the run ends with its verdict so far
            run.phase(run.phase_name, on_error=result.accuracy.status if result.accuracy else "unchecked")
            raise
    result.status = check.accuracy.status


def _prepare(config: Config, ranks: Ranks, run: Run) -> Workload:
    result, loading, notes = run.result, f"loading {config.model.name}", list[str]()
    run.phase(loading, on_error="model_fail_to_load")
    revision, config = config.model.revision, prepare.pin_revision(config, ranks)
    prepare.fetch_for_all(config, ranks)
    if config.batch_size == "auto":
        run.phase("planning the batch size", on_error="model_fail_to_load")
        config, notes = auto_batch.plan_batch(config, ranks)
        result.chosen = ["batch_size"]
        run.phase(loading, on_error="model_fail_to_load")
    workload = prepare.prepare(config, ranks)
    config = workload.config
    result.config = asdict(config) | {"output_dir": str(run.folder)}
    result.config["model"]["revision"] = revision  # as asked, or no older result would compare
    result.model, result.levers = workload.facts, [*workload.recipe.levers]
    result.notes = [*notes, *workload.notes]
    result.data = workload.describe_data()
    result.digests = digests.find_digests(config) if ranks.rank == 0 else {}  # only its record is stored
    return workload


def _use_timed_model(workload: Workload, harness: Harness, run: Run) -> Check:
    """Takes every figure. The check comes after them, so it can neither warm nor crowd them."""
    result = run.result
    model, workload, result.quality, notes = quality.open_model(workload, harness)
    result.notes += notes
    with tuned_process(workload.recipe):  # only now, since building frees much that no step needs again
        check = _measure(model, workload, harness, run)
    resources.release_memory(workload.device)  # the optimizer's
    result.accuracy = check.accuracy
    if check_timed_model(check, model, result.arms()):
        result.quality, notes = quality.last_quality(model, workload, harness, result.quality)
        result.notes += notes
    return check


def _measure(model: nn.Module, workload: Workload, harness: Harness, run: Run) -> Check:
    config, result, timed = workload.config, run.result, workload.config.accuracy != "only"
    result.sharding = workload.strategy.describe(model)
    result.attention = attention.implementation_of(model)
    if not timed:
        switch_off_dropout(model)  # so that the reference can meet the same graphs
    stepper = Stepper(tasks.make_task(model, workload), harness)
    seed_everything(config.seed, workload.dp_rank, 0)

    # Eager goes first, so that nothing that compiling leaves resident counts against it.
    unread = idle.find_idle(model, workload, partial(stepper.warm_up, "eager", config.warmup))
    result.model.idle_parameters, result.model.idle_modules = unread.parameters, unread.modules
    result.notes += unread.notes
    if workload.device.type == "cuda":  # only now, since the model's code may change them
        result.environment["tf32"] = precision.tf32_flags()
    result.sharding_ratio = memory.sharding_ratio(stepper.task)
    # Before the memory probe, since DDP rebuilds its buckets in its second step.
    counts = {length: flops.count_step(stepper, length) for length in config.lengths} if timed else {}
    if count := counts.get(config.seq_len):
        result.sharding.axis_bytes, result.expert_load = counting.by_axis(count.traffic), count.expert_load
    result.eager = memory.measure_memory(stepper, "eager") if timed else None
    if "compiled" in config.arms:
        run.phase(f"compiling with {config.compile.name}")
        observed = harness.ranks.gather(harness.compiler.observe(stepper.warm_up("compiled", config.warmup)))
        result.compile = max(observed, key=lambda seen: (seen.graph_breaks, seen.graphs))
        result.compiled = memory.measure_memory(stepper, "compiled") if timed else None
    traced = _time(stepper, counts, run) if timed else {}
    check = Check.after(workload, harness, stepper.task.loss_scale(), stepper.drawn)
    if timed:
        _explain(stepper, traced, run)
    return check


def _time(stepper: Stepper, counts: dict[int, flops.StepCount], run: Run) -> dict[str, profile.Traced]:
    """Returns each arm's traced step, if profile=true asks for them."""
    config, result, steps = stepper.workload.config, run.result, list[dict[str, timing.TimedStep]]()
    result.compression_ratio = memory.compression_ratio(result.eager, result.compiled)
    seconds = timing.least_seconds(config)
    run.phase(f"timing {config.steps} steps an arm" + (f", and at least {seconds:g} s" if seconds else ""))
    result.peak = peak.find_peak(stepper.ranks, stepper.workload.precision.narrowest, config.peak_tflops)
    result.seq_lens, result.attention_kernels = config.lengths, counts[config.seq_len].attention_kernels
    result.notes += counts[config.seq_len].notes

    def summarise() -> None:  # it outlives the model, so it must not hold the stepper
        result.eager, result.compiled = timing.summarise(result.arms(), steps[:], result.peak)
        result.data = result.data and timing.with_shares(result.data, steps[:])
        if result.compile:
            result.compile.recompiles = sum(step["compiled"].new_graphs for step in steps)

    run.summarise = summarise
    for step in timing.time_steps(stepper, counts):
        steps.append(step)
    summarise()
    if result.compile and stepper.uses_cuda_graphs:
        result.compile.cuda_graphs = timing.count_cuda_graphs(stepper, steps)
    result.findings = [*findings.allocator_retries(steps, config), *findings.small_gpu_step(result)]
    # These two also qualify the figures, so they are notes as well.
    result.notes += [*remarks.notes_on(steps, stepper, result), *(each.sentence for each in result.findings)]
    result.speedup, result.speedup_ci = timing.compare_times(result.arms())
    if not config.profile:
        return {}
    run.phase("profiling")
    traced = profile.profile_arms(stepper, counting.by_collective(counts[config.seq_len].traffic), run.folder)
    for name, arm in result.arms().items():
        arm.profile = traced[name].slowest
    return traced


def _explain(stepper: Stepper, traced: dict[str, profile.Traced], run: Run) -> None:
    result, workload = run.result, stepper.workload
    if workload.config.diagnose:
        run.phase("looking for what slows the step")
    result.findings += findings.graph_breaks(result, bool(workload.layout.blocks))
    found, notes = diagnosis.diagnose(stepper, result, traced.get(findings.faster_arm(result)[0]))
    result.findings += found
    result.notes += notes
    result.findings += findings.small_cpu_step(result, workload.config)
