"""The torchrun entry: one benchmark. distbench/benchmark.py is what it measures."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from distbench.arguments import read_arguments
from distbench.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.jobs.job import Job, run_job
from distbench.results.record import GOOD_STATUSES
from distbench.results.secrets import redact
from distbench.results.store import RESULT_FILE, load_result, refuse_existing, save_result
from distbench.results.table import print_result
from distbench.results.tracking import describe, log_to_wandb

_WAIT_FOR_FIRST_RANK_S = 20


def main(arguments: Sequence[str]) -> int:
    first_on_host = int(os.environ.get("LOCAL_RANK", 0)) == 0
    try:
        config = read_arguments(arguments)
        if isinstance(config, str):
            print(config if first_on_host else "", end="")
            return EXIT_GOOD
        if config.output_dir and int(os.environ.get("RANK", 0)) == 0:
            refuse_existing(Path(config.output_dir).expanduser())

        # Only now, so that a mistyped key is refused before torch has loaded.
        from distbench.benchmark import benchmark
        from distbench.runtime.ranks import join

        job = run_job(config, arguments, join(config.device, config.timeout), benchmark)
    except BadInput as error:
        if not first_on_host:
            # If the first rank has the same error, it says so, and torchrun ends this one meanwhile.
            time.sleep(_WAIT_FOR_FIRST_RANK_S)
        print(f"distbench: {redact(str(error))}", file=sys.stderr, flush=True)
        return EXIT_BAD_INPUT
    if job.rank != 0:
        return EXIT_GOOD  # rank 0 gives the verdict; a failure here would have torchrun end it early
    _publish(job, config.wandb.mode)
    return EXIT_GOOD if job.result.status in GOOD_STATUSES else EXIT_FAILED


def _publish(job: Job, wandb_mode: str) -> None:
    print_result(load_result(job.folder))
    print(f"result    {job.folder / RESULT_FILE}", flush=True)
    job.result.wandb = log_to_wandb(job.folder, wandb_mode)
    if job.result.wandb:
        save_result(job.folder, job.result)
        print(f"wandb     {describe(job.result.wandb)}", flush=True)


if __name__ == "__main__":
    code = main(sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing a process group down can hang or crash once a peer has gone.
    os._exit(code)
