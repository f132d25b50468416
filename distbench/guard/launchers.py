"""The habits of other launchers than ours: those that are put up with, and those that are refused."""

import os
import re
from collections.abc import Sequence

FOLDER_IS_MADE = "DISTBENCH_FOLDER_IS_MADE"  # set by a SLURM job, which then looks for the result there
# For srun, Open MPI and MPICH: the variables with the number of tasks, and with this task's own.
_TASKS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def without_local_rank(arguments: Sequence[str]) -> list[str]:
    """torch.distributed.launch and deepspeed add this option, and set LOCAL_RANK too."""
    return [word for word in arguments if not re.fullmatch(r"--local[-_]rank=\d+", word)]


def separate_tasks() -> int:
    """How many copies of this command srun or mpirun started. Under `srun --pty` only one is typed."""
    counts = (os.environ.get(name, "") for name in _TASKS)
    return 1 if "SLURM_PTY_PORT" in os.environ else next((int(n) for n in counts if n.isdecimal()), 1)


def is_first_task() -> bool:
    names = ("LOCAL_RANK", *_TASKS.values())
    return next((os.environ[name] for name in names if name in os.environ), "0") == "0"


def objection_to_launcher(output_dir: str | None) -> str | None:
    """Why ranks that were started this way must not run."""
    if "WORLD_SIZE" not in os.environ and separate_tasks() > 1:
        return (
            f"each of these {separate_tasks()} tasks would be a run of one rank; use `distbench submit`, "
            "or start one torchrun on each node"
        )
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return (
            "torchrun restarted the ranks, but a failure is a result and is not measured again; "
            "drop --max-restarts, and use `distbench sweep --retry` to rerun failures"
        )
    writes = FOLDER_IS_MADE in os.environ and os.environ.get("RANK") == "0"
    if writes and not os.path.isdir(os.path.expanduser(output_dir or ".")):
        return (
            f"the ranks cannot see {output_dir}, so their result would be lost; "
            "mount it in the container at the same path, and work in the same folder"
        )
    return None
