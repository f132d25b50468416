"""distbench's own steps, through the code that times them in a run: ours.py KEY=VALUE ..."""

import sys
from pathlib import Path

from serve import serve

from distbench.compose import load_config
from distbench.jobs.job import Job, first_record
from distbench.measure.flops import count_step, find_peak
from distbench.measure.memory import measure_memory
from distbench.measure.steps import Stepper
from distbench.runtime.compiler import compiling
from distbench.runtime.ranks import join
from distbench.tasks import make_task
from distbench.tuning.apply import tuned_process
from distbench.workload import build_model, prepare


def main(overrides: list[str]) -> None:
    config = load_config(overrides)
    ranks = join(config.device, config.timeout)
    workload = prepare(config, ranks.device, ranks.world_size, ranks.local_size)
    job = Job(first_record(config, overrides, ranks.world_size), Path(), ranks.rank)
    job.close()  # it neither speaks nor stores anything
    arm = config.arms[-1]
    with compiling(workload.config.compile, len(workload.layout.blocks)) as compiler:
        task = make_task(build_model(workload, ranks, compiler), workload)
        stepper = Stepper(task, workload, ranks, compiler, job)
        with tuned_process(workload.tuning):
            serve(
                {
                    "step": lambda: stepper.time(arm, stepper.next_batches())[ranks.rank].ms,
                    "world_size": lambda: ranks.world_size,
                    "flops": lambda: count_step(stepper, config.seq_len).flops,
                    "peak": lambda: find_peak(ranks, workload.precision.products).flops_per_s,
                    "memory": lambda: measure_memory(stepper, arm).peak_memory_bytes,
                }
            )


if __name__ == "__main__":
    main(sys.argv[1:])
