"""Builds and sends the sbatch commands of `submit` and `tune`, and waits for their jobs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distbench.common.console import say
from distbench.common.textfile import writing_to
from distbench.config.command_line import Settings
from distbench.config.compose import conf_dir
from distbench.config.grid import whole_number
from distbench.errors import BadInput
from distbench.jobs.points import MAX_PROCESSES_A_NODE, Point, refusal
from distbench.jobs.supervise import Interruption

_PASSED_ON = ("partition", "account", "time", "qos", "constraint", "reservation", "mem", "job_name")
SLURM_KEYS = (*_PASSED_ON, "gpus_per_node", "cpus_per_node", "setup", "max_parallel")
_SBATCH_LIMIT_S = 180
_ANSWER_LIMIT_S = 120
_POLL_S = 3
_MOST_UNANSWERED_POLLS = 100


@dataclass(frozen=True)
class Slurm:
    """What a command line asks of SLURM."""

    keys: Settings  # those of SLURM_KEYS
    options: list[str]  # of --sbatch


@dataclass(frozen=True)
class Sbatch:
    options: list[str]
    variables: dict[str, str]
    throttle: str

    def job(self, point: Point, root: Path) -> list[str]:
        return [*self._start(point, root, "%j"), str(sbatch_file()), *_task(point)]

    def array(self, tasks: Sequence[Point], root: Path, listing: Path) -> list[str]:
        indices = f"--array=0-{len(tasks) - 1}{self.throttle}"
        return [*self._start(tasks[0], root, "%A_%a"), indices, str(sbatch_file()), f"--points={listing}"]

    def send(self, command: list[str]) -> str:
        """Runs the sbatch command, and returns the job id."""
        answer = _call(command, _SBATCH_LIMIT_S, **self.variables)
        if answer is None:
            raise BadInput(f"sbatch gave no answer in {_SBATCH_LIMIT_S} s; see squeue before you try again")
        if answer.returncode or not answer.stdout.strip():
            raise BadInput(f"SLURM refused the job: {answer.stderr.strip()[-1000:]}")
        if answer.stderr:
            say(answer.stderr.strip())
        return answer.stdout.strip().splitlines()[-1].partition(";")[0]  # a cluster's name may follow

    def _start(self, point: Point, root: Path, job: str) -> list[str]:
        log = f"--output={str(root).replace('%', '%%')}/slurm-{job}.log"
        return ["sbatch", "--parsable", *self.options, f"--nodes={point.nodes}", log]


def sbatch_file() -> Path:
    return conf_dir().parent / "slurm" / "distbench.sbatch"


def fit_to_nodes(points: list[Point], request: Slurm) -> tuple[list[Point], Sbatch]:
    """Settles the processes and device of each point, and the options that book nodes for them all."""
    slurm = request.keys
    on_gpus = [point.nproc or 1 for point in points if point.config.device != "cpu"]
    asked = slurm.get("gpus_per_node", str(max(on_gpus, default=0)))
    gpus = whole_number("gpus_per_node", asked, 0, MAX_PROCESSES_A_NODE)
    fitted = []
    for point in points:
        if gpus == 0 and point.config.device == "auto":
            # Unless the cluster confines devices, it would otherwise take another job's GPU.
            config = replace(point.config, device="cpu")
            point = replace(point, config=config, arguments=[*point.arguments, "device=cpu"])
        nproc = point.nproc or gpus or 1
        if point.config.device != "cpu" and nproc > gpus:
            raise refusal(
                point.varied, f"{nproc} process(es) a node need as many GPUs, not gpus_per_node={gpus}"
            )
        fitted.append(replace(point, nproc=nproc))
    throttle = f"%{whole_number('max_parallel', slurm['max_parallel'])}" if "max_parallel" in slurm else ""
    return fitted, Sbatch([*_resources(slurm, gpus), *request.options], _variables(slurm), throttle)


def _resources(slurm: Settings, gpus: int) -> list[str]:
    options = [f"--{key.replace('_', '-')}={slurm[key]}" for key in _PASSED_ON if key in slurm]
    options += [f"--gpus-per-node={gpus}"] if gpus else []
    if "cpus_per_node" in slurm:
        return [*options, f"--cpus-per-task={whole_number('cpus_per_node', slurm['cpus_per_node'])}"]
    # A neighbour's job would be in the figures, and SLURM's default is one core for all the ranks.
    return [*options, "--exclusive"]


def _variables(slurm: Settings) -> dict[str, str]:
    variables = {"DISTBENCH_PYTHON": os.environ.get("DISTBENCH_PYTHON") or sys.executable}
    if "setup" in slurm:
        setup = Path(slurm["setup"]).expanduser().absolute()
        if not os.path.isfile(setup):
            raise BadInput(f"setup={slurm['setup']} is not a file; put the commands in one, and name that")
        if b"\r\n" in setup.read_bytes():
            raise BadInput(f"{setup} has Windows line ends, which a shell misreads; convert it with dos2unix")
        variables["DISTBENCH_SETUP"] = str(setup)
    return variables


def _task(point: Point) -> list[str]:
    return [f"nproc={point.nproc}", *point.arguments]


def write_tasks(tasks: Sequence[Point], root: Path) -> Path:
    """A new file each time, since queued tasks still read the last one. Only its owner may read it."""
    with writing_to(root):
        descriptor, name = tempfile.mkstemp(prefix="points-", suffix=".json", dir=root)
        with open(descriptor, "w") as stream:
            json.dump([_task(point) for point in tasks], stream, indent=1)
    return Path(name)


def await_job(job: str, interruption: Interruption) -> None:
    """Waits until the job has left the queue, or cancels it on an interruption."""
    say(f"    waiting for SLURM job {job}")
    unanswered = 0
    while unanswered < _MOST_UNANSWERED_POLLS:
        if interruption.received:
            _call(["scancel", job], _ANSWER_LIMIT_S)
            return
        time.sleep(_POLL_S)
        queue = _call(["squeue", "--noheader", "--format=%T", f"--jobs={job}"], _ANSWER_LIMIT_S)
        if queue and (queue.returncode, queue.stdout.strip()) == (0, ""):
            return
        if queue and "Invalid job id" in queue.stderr:  # it ended long enough ago to be forgotten
            return
        unanswered = 0 if queue and queue.returncode == 0 else unanswered + 1
    raise BadInput(f"squeue does not answer about job {job}; the same command goes on once that has ended")


def _call(command: list[str], limit_s: int, **variables: str) -> subprocess.CompletedProcess[str] | None:
    """Runs a command of SLURM. Returns None if it gives no answer in time."""
    with suppress(subprocess.TimeoutExpired):
        return subprocess.run(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit_s,
        )
    return None
