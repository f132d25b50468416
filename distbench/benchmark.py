"""The benchmark, top to bottom."""

from dataclasses import asdict

from distbench.config import Config
from distbench.jobs.job import Job
from distbench.measure.accuracy import check_accuracy
from distbench.measure.flops import count_step, find_peak
from distbench.measure.memory import measure_memory, sharding_ratio
from distbench.measure.profile import profile_arms
from distbench.measure.quality import evaluate
from distbench.measure.reference import switch_off_dropout
from distbench.measure.steps import Stepper
from distbench.measure.timing import time_arms
from distbench.models.weights import seed_everything
from distbench.results.record import Accuracy, Arm, RankFigures
from distbench.runtime.compiler import Compiler, compiling
from distbench.runtime.environment import describe_environment
from distbench.runtime.parallel import observe_sharding
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory
from distbench.tasks import make_task
from distbench.workload import Workload, build_model, prepare


def benchmark(config: Config, ranks: Ranks, job: Job) -> None:
    """Fills job.result on every rank. The job turns what this raises into a status."""
    result = job.result
    result.environment |= describe_environment(ranks)
    job.phase(f"loading {config.model.name}", on_error="model_fail_to_load")
    workload = prepare(config, ranks.device, ranks.world_size, ranks.local_size)
    result.config = asdict(workload.config) | {"output_dir": str(job.folder)}
    result.model, result.notes = workload.facts, list(workload.notes)

    with compiling(config.compile, len(workload.layout.blocks), config.model.eager_random) as compiler:
        loss_scale = _measure(workload, ranks, compiler, job)
        # The check comes last and builds its own models, so it can neither warm nor crowd the figures.
        release_memory(ranks.device)
        if config.accuracy:
            job.phase("checking accuracy")
            result.accuracy = check_accuracy(workload, ranks, compiler, job, loss_scale)
        else:
            result.accuracy = Accuracy("unchecked", notes=["accuracy=false"])
    result.status = result.accuracy.status


def _measure(workload: Workload, ranks: Ranks, compiler: Compiler, job: Job) -> float:
    """Takes every figure of the live model, and returns the loss scale that it settled on."""
    config, result = workload.config, job.result
    timed = config.accuracy != "only"
    model = build_model(workload, ranks, compiler)
    result.sharding = observe_sharding(model, ranks)
    if not timed:
        switch_off_dropout(model)  # so that the check can use the same graphs
    stepper = Stepper(make_task(model, workload), workload, ranks, compiler, job)
    seed_everything(config.seed, ranks.rank, 0)

    # Eager goes first and whole, so that nothing that compiling leaves resident counts against it.
    for name in config.arms:
        job.phase("warming up" if name == "eager" else f"compiling with {config.compile.name}")
        if name == "eager":
            result.quality.first_loss, _ = evaluate(stepper)
        seconds = stepper.warm_up(name, config.warmup)
        if name == "compiled":
            observed = ranks.gather(compiler.observe(seconds))
            result.compile = max(observed, key=lambda seen: (seen.graph_breaks, seen.graphs))
        if timed:
            arm = Arm(ranks=[RankFigures(rank) for rank in range(ranks.world_size)])
            setattr(result, name, arm)
            measure_memory(stepper, name, arm)
    result.sharding_ratio = sharding_ratio(stepper, result.sharding)
    if timed:
        _time(stepper)
    job.step("eager")
    result.quality.last_loss, result.quality.token_accuracy = evaluate(stepper)
    return stepper.task.loss_scale()


def _time(stepper: Stepper) -> None:
    workload, ranks, job, result = stepper.workload, stepper.ranks, stepper.job, stepper.job.result
    eager, compiled = (arm and arm.peak_memory_bytes for arm in (result.eager, result.compiled))
    result.compression_ratio = eager / compiled if eager and compiled else None
    job.phase(f"timing {workload.config.steps} steps an arm")
    counters = {length: count_step(stepper, length) for length in workload.config.lengths}
    flops = {length: sum(ranks.gather(counter.flops)) or None for length, counter in counters.items()}
    result.peak = find_peak(ranks, workload.precision.products)
    result.seq_lens = workload.config.lengths
    time_arms(stepper, flops)
    if workload.config.profile:
        job.phase("profiling")
        profile_arms(stepper, dict(counters[workload.config.seq_len].collective_bytes))
