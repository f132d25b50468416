"""Runs the candidates of `tune`, on this machine or through SLURM. A run that is stored is not repeated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distbench.common.console import say
from distbench.config.command_line import ConfigFiles, Settings
from distbench.jobs.local import run_to_log
from distbench.jobs.points import Point, compose_points, due_points, place_points, stored_result
from distbench.jobs.sbatch import Slurm, await_job, fit_to_nodes, write_tasks
from distbench.jobs.summary import status_line
from distbench.jobs.supervise import Interruption
from distbench.results.record import Result
from distbench.search.search import Candidate


@dataclass(frozen=True)
class Launcher:
    fixed: Settings  # with nproc, and nodes
    files: ConfigFiles
    slurm: Slurm | None
    root: Path
    interruption: Interruption

    def __call__(self, runs: Sequence[tuple[Candidate, bool]]) -> list[Result | None]:
        points = [self._point(*run) for run in runs]
        points, sbatch = fit_to_nodes(points, self.slurm) if self.slurm else (points, None)
        points = [place_points([point], self.root, 1)[0] for point in points]
        due = due_points(points, retry=False)
        for point in points:
            say(f"{'measuring' if point in due else 'measured earlier:'} {point.title}")
        if due and sbatch:
            job = sbatch.send(sbatch.array(due, self.root, write_tasks(due, self.root)))
            await_job(job, self.interruption)
        else:
            for point in due:
                run_to_log(point, self.interruption)
        if self.interruption.received:
            raise KeyboardInterrupt
        results = [stored_result(point) for point in points]
        for result in results:
            say(f"    {status_line(result) if result else f'no result; see the logs in {self.root}'}")
        return results

    def _point(self, candidate: Candidate, checked: bool) -> Point:
        accuracy = {"accuracy": "true"} if checked else {"accuracy": "false", "reference_memory": "null"}
        [point] = compose_points([self.fixed | candidate.settings | accuracy], self.files)
        return replace(point, varied=candidate.settings | (accuracy if checked else {}))
