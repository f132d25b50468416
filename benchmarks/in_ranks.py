"""What benchmarks do inside ranks: whole runs, or single steps through the code that times them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paired import Cost, cost_of

from distbench.benchmark import benchmark
from distbench.compile.compiler import Compiler
from distbench.config.compose import load_config
from distbench.guard.job import Job, first_record
from distbench.measure.steps import Harness, Stepper
from distbench.results import Result, load_result
from distbench.results.progress import Progress
from distbench.runtime.ranks import Ranks, join
from distbench.workload.assemble import build_model
from distbench.workload.prepare import prepare
from distbench.workload.tasks import make_task


def torchrun(size: int, *script: str, stdout: int | None = None) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}"]
    subprocess.run(
        [*launcher, *script], check=True, stdout=stdout, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )


def cpu_ranks(size: int) -> Ranks:
    """Starts the calling script again under torchrun, and returns only there."""
    if "RANK" not in os.environ:
        torchrun(size, *sys.argv)
        sys.exit()
    return join("cpu", 600)


class Silent(Progress):
    """Says and stores nothing."""


def make_stepper(overrides: Sequence[str], ranks: Ranks, compiler: Compiler) -> Stepper:
    workload = prepare(load_config(overrides), ranks)
    return Stepper(make_task(build_model(workload, compiler), workload), Harness(ranks, compiler, Silent()))


def step_cost(stepper: Stepper) -> Cost:
    """Of the compiled arm, if there is one."""
    config, used = stepper.workload.config, []

    @contextmanager
    def on_processor() -> Iterator[None]:
        start = time.process_time()
        yield
        used.append(1000 * (time.process_time() - start))

    samples = stepper.time(config.arms[-1], stepper.next_batches(), config.seq_len, on_processor())
    return cost_of(stepper.ranks.gather((samples[stepper.ranks.rank].ms, *used)))


def run_here(overrides: Sequence[str], ranks: Ranks) -> Result:
    """A whole run in these ranks, for its verdict. The job of a rank other than 0 stores nothing."""
    config = load_config(overrides)
    job = Job(first_record(config, overrides, ranks.world_size), Path(), rank=1)
    try:
        benchmark(config, ranks, job)
    except Exception as error:
        job.result.status, job.result.error = job.explain(error)
    return job.result


def run_once(size: int, overrides: Sequence[str]) -> Result:
    """A launch of its own, as a user would make it, so that no earlier model counts as its memory."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = [*overrides, "wandb.mode=disabled", f"output_dir={scratch}"]
        torchrun(size, "-m", "distbench", *keys, stdout=subprocess.DEVNULL)
        return load_result(scratch)
