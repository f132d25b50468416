"""The benchmark, top to bottom."""

from dataclasses import asdict

from torch import nn

from distbench.config import Config
from distbench.jobs.job import Job
from distbench.measure.accuracy import check_accuracy
from distbench.measure.flops import StepCount, count_step, find_peak
from distbench.measure.memory import measure_memory, sharding_ratio
from distbench.measure.profile import profile_arms
from distbench.measure.quality import evaluate
from distbench.measure.reference import switch_off_dropout
from distbench.measure.steps import Stepper
from distbench.measure.timing import time_arms
from distbench.models.weights import seed_everything
from distbench.results.record import Accuracy
from distbench.runtime.compiler import Compiler, compiling
from distbench.runtime.environment import describe_environment
from distbench.runtime.lockstep import in_lockstep
from distbench.runtime.parallel import observe_sharding
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory
from distbench.tasks import make_task
from distbench.tuning.apply import tuned_process
from distbench.workload import Workload, build_model, prepare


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
    model = build_model(workload, ranks, compiler)
    with tuned_process(workload.tuning):  # only now, since building frees much that no step needs again
        return _measure_model(model, workload, ranks, compiler, job)


def _measure_model(model: nn.Module, workload: Workload, ranks: Ranks, compiler: Compiler, job: Job) -> float:
    config, result = workload.config, job.result
    timed = config.accuracy != "only"
    result.sharding = observe_sharding(model, ranks)
    if not timed:
        switch_off_dropout(model)  # so that the check can use the same graphs
    stepper = Stepper(make_task(model, workload), workload, ranks, compiler, job)
    seed_everything(config.seed, ranks.rank, 0)

    # Eager goes first, so that nothing that compiling leaves resident counts against it.
    job.phase("warming up")
    with in_lockstep(model, ranks):
        result.quality.first_loss, _ = evaluate(stepper)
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
    job.step("eager")
    result.quality.last_loss, result.quality.token_accuracy = evaluate(stepper)
    if config.task == "generate" and config.model.pretrained:
        from distbench.measure.generation import text_sample  # transformers takes seconds to import

        job.step(config.arms[-1])
        with compiler.arm(config.arms[-1]):
            result.quality.sample = text_sample(model, workload, ranks.rank)
    return stepper.task.loss_scale()


def _time(stepper: Stepper, counts: dict[int, StepCount]) -> None:
    config, job, result = stepper.workload.config, stepper.job, stepper.job.result
    eager, compiled = (arm.peak_memory_bytes if arm else None for arm in (result.eager, result.compiled))
    result.compression_ratio = eager / compiled if eager and compiled else None
    job.phase(f"timing {config.steps} steps an arm")
    result.peak = find_peak(stepper.ranks, stepper.workload.precision.products)
    result.seq_lens = config.lengths
    time_arms(stepper, {length: count.flops for length, count in counts.items()})
    if config.profile:
        job.phase("profiling")
        profile_arms(stepper, counts[config.seq_len].collective_bytes)
