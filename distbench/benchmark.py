"""The benchmark, top to bottom."""

from dataclasses import asdict

from torch import nn

from distbench.accuracy.check import Check, check_against_reference, check_timed_model
from distbench.accuracy.reference import switch_off_dropout
from distbench.accuracy.trial import Harness
from distbench.compile.compiler import Compiler, compiling
from distbench.config.schema import Config
from distbench.guard.job import Job
from distbench.measure.extras import open_model, take_last_quality
from distbench.measure.flops import StepCount, count_step, find_peak
from distbench.measure.idle import naming_idle_parameters
from distbench.measure.memory import measure_memory, sharding_ratio
from distbench.measure.profile import profile_arms
from distbench.measure.steps import Stepper
from distbench.measure.timing import time_arms
from distbench.models.weights import seed_everything
from distbench.parallel.strategy import observe_sharding
from distbench.recipe.apply import tuned_process
from distbench.runtime.attempts import Stranded
from distbench.runtime.environment import describe_environment
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory
from distbench.workload.digests import find_digests
from distbench.workload.prepare import Workload, prepare
from distbench.workload.tasks import make_task


def benchmark(config: Config, ranks: Ranks, job: Job) -> None:
    """Fills job.result on every rank. The job turns what this raises into a status."""
    result = job.result
    result.environment |= describe_environment(ranks)
    job.phase(f"loading {config.model.name}", on_error="model_fail_to_load")
    workload = prepare(config, ranks.device, ranks.world_size, ranks.local_size)
    config = workload.config
    result.config = asdict(config) | {"output_dir": str(job.folder)}
    result.model, result.notes = workload.facts, list(workload.notes)
    result.levers = list(workload.tuning.levers)
    result.digests = find_digests(config) if ranks.rank == 0 else {}  # only its record is stored

    with compiling(config.compile, len(workload.layout.blocks), config.model.eager_random) as compiler:
        try:
            check = _use_timed_model(workload, ranks, compiler, job)
            if config.accuracy:
                check_against_reference(check)
        except Stranded:  # the figures are taken, so the run ends with the verdict that it has so far
            job.phase(job.phase_name, on_error=result.accuracy.status if result.accuracy else "unchecked")
            raise
    result.status = check.accuracy.status


def _use_timed_model(workload: Workload, ranks: Ranks, compiler: Compiler, job: Job) -> Check:
    """Takes every figure. The check comes after them, so it can neither warm nor crowd them."""
    model, workload = open_model(workload, ranks, compiler, job)
    with tuned_process(workload.tuning):  # only now, since building frees much that no step needs again
        loss_scale, steps_drawn = _measure(model, workload, ranks, compiler, job)
    release_memory(ranks.device)  # the optimizer's
    check = Check(workload, Harness(ranks, compiler, job), loss_scale)
    job.result.accuracy = check.accuracy
    if workload.config.accuracy:
        job.phase("checking accuracy")
    else:
        check.accuracy.notes.append("accuracy=false")
    if not workload.config.accuracy or check_timed_model(check, model, steps_drawn):
        take_last_quality(model, workload, ranks, compiler, job)
    return check


def _measure(
    model: nn.Module, workload: Workload, ranks: Ranks, compiler: Compiler, job: Job
) -> tuple[float, int]:
    """Returns the loss scale that training settled on, and the number of steps whose batches it drew."""
    config, result = workload.config, job.result
    timed = config.accuracy != "only"
    result.sharding = observe_sharding(model, ranks)
    if not timed:
        switch_off_dropout(model)  # so that the reference can meet the same graphs
    stepper = Stepper(make_task(model, workload), workload, ranks, compiler, job)
    seed_everything(config.seed, ranks.rank, 0)

    # Eager goes first, so that nothing that compiling leaves resident counts against it.
    with naming_idle_parameters(model, workload, ranks, result):
        stepper.warm_up("eager", config.warmup)
    result.sharding_ratio = sharding_ratio(stepper, result.sharding)
    # Before the memory probe, since DDP rebuilds its buckets in its second step.
    counts = {length: count_step(stepper, length) for length in config.lengths} if timed else {}
    result.eager = measure_memory(stepper, "eager") if timed else None
    if "compiled" in config.arms:
        job.phase(f"compiling with {config.compile.name}")
        observed = ranks.gather(compiler.observe(stepper.warm_up("compiled", config.warmup)))
        result.compile = max(observed, key=lambda seen: (seen.graph_breaks, seen.graphs))
        result.compiled = measure_memory(stepper, "compiled") if timed else None
    if timed:
        _time(stepper, counts)
    return stepper.task.loss_scale(), stepper.drawn


def _time(stepper: Stepper, counts: dict[int, StepCount]) -> None:
    config, job, result = stepper.workload.config, stepper.job, stepper.job.result
    eager, compiled = (arm.peak_memory_bytes if arm else None for arm in (result.eager, result.compiled))
    result.compression_ratio = eager / compiled if eager and compiled else None
    job.phase(f"timing {config.steps} steps an arm")
    result.peak = find_peak(stepper.ranks, stepper.workload.precision.products)
    result.seq_lens = config.lengths
    result.notes += counts[config.seq_len].notes
    time_arms(stepper, {length: count.flops for length, count in counts.items()})
    if config.profile:
        job.phase("profiling")
        profile_arms(stepper, counts[config.seq_len].collective_bytes)
