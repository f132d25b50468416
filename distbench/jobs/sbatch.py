"""Builds and sends the sbatch commands of `submit` and `tune`."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distbench.config.compose import conf_dir
from distbench.config.grid import Settings, whole_number
from distbench.errors import BadInput
from distbench.guard.progress import say
from distbench.jobs.points import MAX_PROCESSES_A_NODE, Point, refusal

_PASSED_ON = ("partition", "account", "time", "qos", "constraint", "reservation", "mem", "job_name")
SLURM_KEYS = (*_PASSED_ON, "gpus_per_node", "cpus_per_node", "setup", "max_parallel")
_SBATCH_LIMIT_S = 180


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
        """Returns the job id."""
        return _submit(command, self.variables)

    def _start(self, point: Point, root: Path, job: str) -> list[str]:
        log = f"--output={str(root).replace('%', '%%')}/slurm-{job}.log"
        return ["sbatch", "--parsable", *self.options, f"--nodes={point.nodes}", log]


def sbatch_of(slurm: Settings, gpus: int, more: Sequence[str]) -> Sbatch:
    throttle = f"%{whole_number('max_parallel', slurm['max_parallel'])}" if "max_parallel" in slurm else ""
    return Sbatch([*_resources(slurm, gpus), *more], _variables(slurm), throttle)


def sbatch_file() -> Path:
    return conf_dir().parent / "slurm" / "distbench.sbatch"


def fit_to_nodes(points: list[Point], slurm: Settings) -> tuple[list[Point], int]:
    """The points with their processes and device settled, and the GPUs a node that they need."""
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
    return fitted, gpus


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
    try:
        descriptor, name = tempfile.mkstemp(prefix="points-", suffix=".json", dir=root)
        with open(descriptor, "w") as stream:
            json.dump([_task(point) for point in tasks], stream, indent=1)
    except OSError as error:
        raise BadInput(f"cannot write to {root}: {error.strerror}") from None
    return Path(name)


def _submit(command: list[str], variables: dict[str, str]) -> str:
    try:
        answer = subprocess.run(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SBATCH_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        raise BadInput(
            f"sbatch gave no answer in {_SBATCH_LIMIT_S} s; see squeue before you try again"
        ) from None
    if answer.returncode or not answer.stdout.strip():
        raise BadInput(f"SLURM refused the job: {answer.stderr.strip()[-1000:]}")
    if answer.stderr:
        say(answer.stderr.strip())
    return answer.stdout.strip().splitlines()[-1].partition(";")[0]  # a cluster's name may follow
