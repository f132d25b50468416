"""Builds and sends the sbatch commands of `submit` and `tune`."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distbench.common.textfile import writing_to
from distbench.config.compose import conf_dir
from distbench.config.grid import whole_number
from distbench.errors import BadInput
from distbench.jobs.booking import Slurm, job_variables, on_booked_device, sbatch_options
from distbench.jobs.points import Point, refusal
from distbench.jobs.slurm import NoAnswer, SentJob, SlurmFailure, ask

_SBATCH_LIMIT_S = 180


@dataclass(frozen=True)
class Sbatch:
    options: list[str]
    variables: dict[str, str]
    throttle: str

    def job(self, point: Point, root: Path) -> list[str]:
        return [*self._start(point, root, "%j"), str(sbatch_file()), *_task(point)]

    def array(self, tasks: Sequence[Point], root: Path, listing: Path, limit: int) -> list[str]:
        """Where arrays are off, and `limit` is 0, the one task is a plain job."""
        start = self._start(tasks[0], root, "%A_%a" if limit else "%j")
        indices = [f"--array=0-{len(tasks) - 1}{self.throttle}"] if limit else []
        return [*start, *indices, str(sbatch_file()), f"--points={listing}"]

    def send(self, command: list[str]) -> SentJob:
        try:
            answer = ask(*command, limit_s=_SBATCH_LIMIT_S, variables=self.variables)
        except NoAnswer as failure:
            raise BadInput(f"{failure}; see squeue before you try again") from None
        except SlurmFailure as failure:
            raise BadInput(f"SLURM refused the job: {str(failure).removeprefix('sbatch failed: ')}") from None
        if not answer:
            raise BadInput("sbatch gave no job id")
        job, _, cluster = answer.splitlines()[-1].partition(";")
        return SentJob(job, cluster or None)

    def _start(self, point: Point, root: Path, job: str) -> list[str]:
        log = f"--output={str(root).replace('%', '%%')}/slurm-{job}.log"
        return ["sbatch", "--parsable", *self.options, f"--nodes={point.nodes}", log]


def sbatch_file() -> Path:
    return conf_dir().parent / "slurm" / "distbench.sbatch"


def fit_to_nodes(points: list[Point], request: Slurm) -> tuple[list[Point], Sbatch]:
    """Settles the processes and device of each point, and the options that book nodes for them all."""
    keys, gpus = request.keys, request.gpus
    if gpus is None:
        gpus = max((point.nproc or 1 for point in points if point.config.device != "cpu"), default=0)
    fitted = []
    for point in (on_booked_device(point, gpus) for point in points):
        nproc = point.nproc or gpus or 1
        if point.config.device != "cpu" and nproc > gpus:
            raise refusal(
                point.varied, f"{nproc} process(es) a node need as many GPUs, not gpus_per_node={gpus}"
            )
        fitted.append(replace(point, nproc=nproc))
    throttle = f"%{whole_number('max_parallel', keys['max_parallel'])}" if "max_parallel" in keys else ""
    return fitted, Sbatch(sbatch_options(request, gpus), job_variables(request), throttle)


def into_arrays(points: Sequence[Point], limit: int) -> list[list[Point]]:
    """The tasks of one array all have the same number of nodes."""
    by_nodes: dict[int, list[Point]] = {}
    for point in points:
        by_nodes.setdefault(point.nodes, []).append(point)
    size = limit or 1
    return [alike[at : at + size] for alike in by_nodes.values() for at in range(0, len(alike), size)]


def _task(point: Point) -> list[str]:
    return [f"nproc={point.nproc}", *point.arguments]


def write_tasks(tasks: Sequence[Point], root: Path) -> Path:
    """A new file each time, since queued tasks still read the last one. Only its owner may read it."""
    with writing_to(root):
        descriptor, name = tempfile.mkstemp(prefix="points-", suffix=".json", dir=root)
        with open(descriptor, "w") as stream:
            json.dump([_task(point) for point in tasks], stream, indent=1)
    return Path(name)
