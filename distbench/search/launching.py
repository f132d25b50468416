"""Runs the candidates of `tune`, on this machine or through SLURM. A run that is stored is not repeated."""

import argparse
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distbench.config.grid import Settings
from distbench.errors import BadInput
from distbench.guard.progress import say
from distbench.jobs import torchrun
from distbench.jobs.points import Point, compose_points, is_due, place_points, set_aside, stored_result
from distbench.jobs.summary import outcome
from distbench.jobs.sbatch import fit_to_nodes, sbatch_of, write_tasks
from distbench.jobs.supervise import Interruption, supervise
from distbench.results.record import Result
from distbench.search.search import Candidate

_POLL_S = 3
_MOST_UNANSWERED_POLLS = 100
_ANSWER_LIMIT_S = 120


@dataclass(frozen=True)
class Launcher:
    fixed: Settings  # with nproc, and nodes
    options: argparse.Namespace
    slurm: Settings | None
    root: Path
    interruption: Interruption

    def __call__(self, runs: Sequence[tuple[Candidate, bool]]) -> list[Result | None]:
        points = [self._point(*run) for run in runs]
        gpus = 0
        if self.slurm is not None:
            points, gpus = fit_to_nodes(points, self.slurm)
        points = [place_points([point], self.root, 1)[0] for point in points]
        due = [point for point in points if is_due(stored_result(point), retry=False)]
        for point in points:
            say(f"{'measuring' if point in due else 'measured earlier:'} {point.title}")
        if due and self.slurm is not None:
            sbatch = sbatch_of(self.slurm, gpus, self.options.sbatch)
            self._await(sbatch.send(sbatch.array(due, self.root, write_tasks(due, self.root))))
        else:
            for point in due:
                set_aside(point, stored_result(point))
                command = torchrun.command(point.nproc or 1)
                supervise(command, point, self.interruption, to_log=True, record_refusal=True)
        if self.interruption.received:
            raise KeyboardInterrupt
        results = [stored_result(point) for point in points]
        for result in results:
            say(f"    {outcome(result) if result else f'no result; see the logs in {self.root}'}")
        return results

    def _point(self, candidate: Candidate, checked: bool) -> Point:
        accuracy = {"accuracy": "true"} if checked else {"accuracy": "false", "reference_memory": "null"}
        [point] = compose_points([self.fixed | candidate.settings | accuracy], self.options)
        return replace(point, varied=candidate.settings | (accuracy if checked else {}))

    def _await(self, job: str) -> None:
        say(f"    waiting for SLURM job {job}")
        unanswered = 0
        while unanswered < _MOST_UNANSWERED_POLLS:
            if self.interruption.received:
                _ask("scancel", job)
                return
            time.sleep(_POLL_S)
            queue = _ask("squeue", "--noheader", "--format=%T", f"--jobs={job}")
            if queue and (queue.returncode, queue.stdout.strip()) == (0, ""):
                return
            if queue and "Invalid job id" in queue.stderr:  # it ended long enough ago to be forgotten
                return
            unanswered = 0 if queue and queue.returncode == 0 else unanswered + 1
        raise BadInput(
            f"squeue does not answer about job {job}; the same command goes on once that has ended"
        )


def _ask(*command: str) -> subprocess.CompletedProcess[str] | None:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_ANSWER_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        return None


def refuse_without_slurm() -> None:
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise BadInput("nodes=N measures through SLURM, which is not on the PATH; world_size=N only plans")
