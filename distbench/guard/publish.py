"""The end of every run, good or bad: store it, show it, and only then tell wandb."""

import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from distbench.common.console import complain, guarding_stdout, plain
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.store import RESULT_FILE, save_result, without_secrets
from distbench.views.table import print_result
from distbench.views.tracking import LiveRun, describe, log_to_wandb

RESCUE_PREFIX = "distbench-rescued-"


def publish(
    folder: Path, result: Result, quiet: bool = False, live: LiveRun | None = None, logs: bool = True
) -> int:
    """Returns the exit code. Without `logs`, it starts no wandb run."""
    result.phase = None
    home = _store(folder, result)
    if not quiet:
        with suppress(OSError, BadInput), guarding_stdout():  # the terminal may be gone
            print_result(without_secrets(result))
            if home:
                print(plain(f"result    {home / RESULT_FILE}"))
    if home is None:
        return EXIT_FAILED
    if logs:
        result.wandb = log_to_wandb(home, result.config["wandb"]["mode"], result.status == "killed", live)
    if result.wandb:
        with suppress(OSError, BadInput), guarding_stdout():
            save_result(home, result)
            if not quiet:
                later = f"; to try again: distbench log {shlex.quote(str(home))}"
                print(plain(f"wandb     {describe(result.wandb)}{later * (result.wandb.mode == 'failed')}"))
    return EXIT_GOOD if home == folder and result.status in GOOD_STATUSES else EXIT_FAILED


def _store(folder: Path, result: Result) -> Path | None:
    """Where the result now lies. If its own folder is full or gone, another disk may have room."""
    try:
        save_result(folder, result)
        return folder
    except OSError as error:
        problem = f"cannot write {folder / RESULT_FILE}: {error.strerror}"
    try:
        refuge = Path(tempfile.mkdtemp(prefix=RESCUE_PREFIX))
        save_result(refuge, result)
    except OSError:
        complain(f"{problem}; the figures are only in this output")
        return None
    complain(f"{problem}; the result is in {refuge} instead")
    return refuge
