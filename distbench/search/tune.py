"""The course of `tune`: plan the candidates, measure the most promising, and advise."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from distbench.common.console import say
from distbench.common.processes import share_cores, usable_cpus
from distbench.config.command_line import ConfigFiles, Settings, as_words
from distbench.config.compose import choices
from distbench.errors import BadInput
from distbench.jobs.booking import Slurm
from distbench.jobs.checker import MOST_RANKS_A_CORE, Checker
from distbench.jobs.local import run_to_log
from distbench.jobs.points import (
    Point,
    compose_points,
    due_points,
    output_folder,
    place_points,
    stored_result,
)
from distbench.jobs.sbatch import fit_to_nodes, into_arrays, write_tasks
from distbench.jobs.slurm import array_limit, await_jobs
from distbench.jobs.summary import status_line
from distbench.jobs.supervise import Interruption
from distbench.results.record import Result
from distbench.search import advice
from distbench.search.meshes import MeshSearch
from distbench.search.own import plan_own, with_own_row
from distbench.search.planner import Planner
from distbench.search.question import Question
from distbench.search.remedies import find_remedies
from distbench.search.request import Request
from distbench.search.search import Candidate, best_distinct
from distbench.search.space import Choices, Space
from distbench.search.trials import run_trials

_AT_A_TIME_ON_SLURM = 4
_STEPS_A_RUN = 25  # with warm-up and probes, in both arms


def tune(question: Question) -> advice.Advice:
    """Finds the best configuration that fits."""
    request, limits, slurm = question.request, question.limits, question.slurm
    if slurm and not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise BadInput("nodes=N measures through SLURM, which is not on the PATH; world_size=N only plans")
    measures = slurm is not None or request.is_local
    sizes = sorted(question.world_sizes, reverse=True) or [_world_size(request, question.typed, slurm)]
    # A degree that a file of the user's sets is as fixed as one that was typed.
    typed = {f"parallel.{axis}": [str(n)] for axis, n in request.config.parallel.degrees.items()}
    typed |= question.typed
    fixed = {key: text for key, text in request.settings.items() if key not in typed}
    request = replace(request, settings=fixed)
    node = int(request.hardware.get("gpus_per_node", sizes[0] if measures else 8))
    spaces = [
        Space(request.config, typed, size, min(size, node), limits.global_batch, question.own_strategy)
        for size in sizes
    ]
    for space in spaces:
        space.starts()  # refuses at once what no mesh can suit
    world_size, node_size = sizes[0], spaces[0].node_size
    if slurm:
        say(
            f"tune will submit jobs of {world_size // node_size} node(s) to SLURM, since nodes is given. "
            f"To only plan, as `distbench plan` does, give world_size={world_size} and no key of SLURM."
        )

    with Planner(request, world_size, limits.memory, measures) as planner:
        planner.start_children(sum(space.size(mesh) for space in spaces for mesh in space.starts()))
        # At a fixed global batch, a larger batch makes no step longer.
        bounded = measures and not limits.global_batch
        longest_ms = 1000 * limits.budget_s / limits.runs / _STEPS_A_RUN if bounded else float("inf")
        planned = _search(spaces, planner, longest_ms)
        own = plan_own(question.own, planner, fixed, planned[0], world_size)
        if isinstance(own, Candidate):
            planned = _with_own(own, planned)
        if not (fitting := [candidate for candidate in planned if candidate.plan.fits]):
            return advice.nothing_fits(planned[0], find_remedies(planned[0], planner, limits.global_batch))

    goal = advice.Goal(
        starts={space.world_size: _command_start(request, slurm, space) for space in spaces},
        fixed={key: text for key, text in fixed.items() if key != "output_dir"},
        global_batches={size: question.global_batch(size) for size in sizes},
        objective=question.objective,
        tokens=request.tokens,
        exports=_export_start(request, node_size, slurm),
        own=own if isinstance(own, Candidate) else None,
    )
    if not measures:
        return with_own_row(advice.from_plans(fitting, goal), own, fitting, goal, request.origin)
    with Checker(request.files) as checker:
        checker.fetch_models([request.config])
    root = output_folder(request.config, "tune").absolute()
    launch = {"nproc": str(node_size)} | ({"nodes": str(world_size // node_size)} if slurm else {})
    if slurm is None:
        share_cores(world_size)
    launcher = _Launcher(fixed | launch, request.files, slurm, root, Interruption().catch())
    at_a_time = 1 if slurm is None else _AT_A_TIME_ON_SLURM
    first = goal.own if goal.own in fitting else None
    try:
        trials = run_trials(fitting, launcher, limits.budget_s, limits.runs, at_a_time, limits.memory, first)
    except KeyboardInterrupt:
        say(f"interrupted; to go on, run the same command with output_dir={shlex.quote(str(root))}")
        raise
    found = advice.from_trials(trials, goal, limits.memory, root)
    return with_own_row(found, own, fitting, goal, request.origin)


def _with_own(own: Candidate, planned: list[Candidate]) -> list[Candidate]:
    """It takes the place of the candidate that is the same in other words."""
    alike = (each for each in planned if len(best_distinct([own, each])) == 1)
    twin = next((each for each in alike if each.plan.world_size == own.plan.world_size), None)
    return [own if each is twin else each for each in planned] if twin else [*planned, own]


def _export_start(request: Request, node_size: int, slurm: Slurm | None) -> list[str]:
    """The command that exports a candidate, without its keys and ranks. Empty if it does not train."""
    if not request.config.trains:
        return []
    name, words = request.hardware.get("name"), []
    if name in choices("hardware", request.files.directory):
        words.append(f"hardware={name}")
    if slurm or not request.is_local:
        words.append(f"hardware.gpus_per_node={request.hardware.get('gpus_per_node', node_size)}")
    return ["distbench", "export", *request.files.as_options(), *words]


def _search(spaces: list[Space], planner: Planner, longest_ms: float) -> list[Candidate]:
    """From the most ranks down, until nothing fits. Each climb starts at the best settings of the last."""
    planned: list[Candidate] = []
    like = None
    for space in spaces:
        search = MeshSearch(
            space, partial(planner.plan, world_size=space.world_size), longest_ms, planner.map
        )
        found = search.run(like)
        planned, like = planned + found, found[0].settings
        where = f" on {len(search.meshes)} meshes" * (len(search.meshes) > 1)
        where += f" for {space.world_size} ranks" * (len(spaces) > 1)
        fitting = sum(candidate.plan.fits for candidate in found)
        say(f"planned {search.planned} of {search.size} candidates{where}; {fitting} distinct ones fit")
        if not fitting:
            break
    return planned


def _world_size(request: Request, typed: Choices, slurm: Slurm | None) -> int:
    if slurm is not None:
        if request.is_local and request.config.device != "cpu":
            raise BadInput("add hardware=NAME, so that candidates are planned for the cluster's GPUs")
        return request.world_size or 1
    if not request.is_local:
        if request.world_size is None:
            raise BadInput("hardware=NAME needs world_size=N; to measure on this machine, drop hardware")
        return request.world_size
    replicas = typed.get("parallel.replicate") if request.config.parallel.degrees else None
    shape = {"parallel": "hsdp", "parallel.replicate": replicas[-1]} if replicas else {}
    with Checker(request.files) as checker:
        [point] = compose_points([request.settings | shape], request.files)
        devices = checker.count_devices(point.config)
        world_size = request.world_size or checker.with_nproc(point).nproc or 1
    if world_size > (devices or MOST_RANKS_A_CORE * usable_cpus()):
        raise BadInput(f"this machine cannot run {world_size} ranks; to rank by the plan, add hardware=NAME")
    return world_size


def _command_start(request: Request, slurm: Slurm | None, space: Space) -> list[str]:
    """The command that runs a candidate, without the keys of the run."""
    world_size, node_size = space.world_size, space.node_size
    nodes = f"nodes={world_size // node_size}"
    if slurm is not None:
        start = ["submit", nodes, *as_words({"nproc": str(node_size)} | slurm.keys), *slurm.as_options()]
    elif world_size > node_size:
        start = ["submit", nodes, f"gpus_per_node={node_size}"]
    else:
        start = ["run", f"nproc={world_size}"]
    return ["distbench", *start, *request.files.as_options()]


@dataclass(frozen=True)
class _Launcher:
    """Runs candidates, on this machine or through SLURM. A run that is stored is not repeated."""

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
        if due and sbatch and self.slurm:
            limit = array_limit(self.slurm.given.clusters)
            jobs = [
                sbatch.send(sbatch.array(tasks, self.root, write_tasks(tasks, self.root), limit))
                for tasks in into_arrays(due, limit)
            ]
            await_jobs(jobs, self.interruption)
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
