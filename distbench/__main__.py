"""The torchrun entry: one benchmark, which is distbench/benchmark.py, or with --probe one probe."""

import gc
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from distbench.commands.arguments import read_arguments
from distbench.common.console import complain, guarding_stdout
from distbench.config.probe import PROBE_FLAG
from distbench.config.schema import Config
from distbench.errors import EXIT_BAD_INPUT, EXIT_GOOD, BadInput
from distbench.guard.job import Job
from distbench.guard.launchers import is_first_task, objection_to_launcher, without_local_rank
from distbench.guard.rank import run_rank

if TYPE_CHECKING:
    from distbench.runtime.ranks import Ranks

_WAIT_FOR_FIRST_RANK_S = 20


def main(arguments: Sequence[str]) -> int:
    first_on_host = int(os.environ.get("LOCAL_RANK", 0)) == 0
    arguments = without_local_rank(arguments)
    try:
        if PROBE_FLAG in arguments:
            from distbench.commands.probe import as_rank

            as_rank(arguments)
        config = read_arguments(arguments)
        if isinstance(config, str):
            with guarding_stdout():
                print(config if first_on_host else "", end="")
            return EXIT_GOOD
        if objection := objection_to_launcher(config.output_dir):
            if is_first_task():
                complain(objection)
            return EXIT_BAD_INPUT
        gc.disable()  # until torch is imported, which makes a million objects and no garbage
        run_rank(config, arguments, _benchmark)
    except BadInput as error:
        gc.enable()
        if not first_on_host:
            # If the first rank has the same error, it says so, and torchrun ends this one meanwhile.
            time.sleep(_WAIT_FOR_FIRST_RANK_S)
        complain(error)
        return EXIT_BAD_INPUT


def _benchmark(config: Config, ranks: "Ranks", job: Job) -> None:
    # Only now, so that a mistyped key is refused at once, and a failing import is a recorded failure.
    from distbench.benchmark import benchmark

    gc.freeze()  # so that no later collection has to look at them
    gc.enable()
    benchmark(config, ranks, job)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C needs no traceback from every rank
    sys.exit(main(sys.argv[1:]))
