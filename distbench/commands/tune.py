"""`distbench tune`: the fastest configuration that fits."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from distbench.common.processes import share_cores, usable_cpus
from distbench.common.units import parse_seconds, parse_size
from distbench.config.grid import Settings, read_settings, whole_number
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.guard.progress import say
from distbench.jobs.checker import Checker
from distbench.jobs.points import command_parser, compose_points, output_folder
from distbench.jobs.sbatch import SLURM_KEYS
from distbench.jobs.supervise import Interruption
from distbench.search import advice
from distbench.search.launching import Launcher, refuse_without_slurm
from distbench.search.planner import Planner
from distbench.search.remedies import find_remedies
from distbench.search.request import Request, read_request
from distbench.search.search import Search
from distbench.search.space import find_axes, take_choices
from distbench.search.trials import run_trials

_DESCRIPTION = """\
Searches batch_size, checkpointing, parallel.reshard_after_forward, the HSDP shape, model.wrap and recipe.
It plans the candidates, measures the most promising, and checks the winner's accuracy.
Any of those keys that you set stays as it is; KEY=A,B limits the search to those values.

  memory_limit=SIZE      the most tensor memory a rank; by default what the device has
  global_batch_size=N    sequences a step over all ranks; grad_accum makes up for smaller batches
  budget=10m max_runs=8  limits on measuring

  nproc=N                          measure on this machine (the default)
  nodes=N gpus_per_node=G          measure through SLURM, with the keys of `distbench submit`
  hardware=NAME world_size=N       measure nothing, and rank by the plan alone"""

_AT_A_TIME_ON_SLURM = 4
_STEPS_A_RUN = 25  # with warm-up and probes, in both arms
_MOST_RANKS_A_CORE = 4


@dataclass(frozen=True)
class _Limits:
    memory: int | None
    global_batch: int | None
    budget_s: float
    runs: int


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("tune", "[KEY=VALUE ...] [memory_limit=SIZE] [--json]", _DESCRIPTION)
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    parser.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as for submit")
    options = parser.parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    limits = _take_limits(settings)
    typed = take_choices(settings, options.config_dir)
    slurm = _take_slurm(settings, options)
    if any(key.startswith("tuned.") for key in settings):
        typed.setdefault("recipe", ["tuned"])
    # Each searched key has one of its values for now, since the rules of the others may depend on it.
    first = {key: values[-1] for key, values in typed.items() if key != "parallel.replicate"}
    request = read_request(settings | first, options)
    fixed = {key: text for key, text in request.settings.items() if key not in typed}
    if request.config.accuracy is not True:
        raise BadInput("tune decides which runs check accuracy; drop that key")
    measures = slurm is not None or request.is_local
    world_size = _world_size(request, options, slurm)
    node_size = min(world_size, int(request.hardware.get("gpus_per_node", 8 if not measures else world_size)))
    axes = find_axes(request.config, typed, world_size, node_size, limits.global_batch)

    with Planner(request, fixed, options, world_size, limits.memory, measures) as planner:
        # At a fixed global batch, a larger batch makes no step longer.
        bounded = measures and not limits.global_batch
        longest_ms = 1000 * limits.budget_s / limits.runs / _STEPS_A_RUN if bounded else float("inf")
        search = Search(axes, planner.plan, longest_ms, planner.threads.map)
        planned = search.run()
        fitting = [candidate for candidate in planned if candidate.plan.fits]
        remedies = [] if fitting else find_remedies(planned[0], planner, limits.global_batch)
    say(f"planned {len(search.seen)} of {search.size} candidates; {len(fitting)} distinct ones fit")

    launch = {"nproc": str(node_size)} | (
        {"nodes": str(world_size // node_size)} if slurm is not None else {}
    )
    command = _command_start(fixed, options, slurm, world_size, node_size)
    if not fitting:
        found = advice.nothing_fits(planned[0], remedies)
    elif not measures:
        found = advice.from_plans(fitting, command)
    else:
        root = output_folder(request.config, "tune").absolute()
        if slurm is None:
            share_cores(world_size)
        launcher = Launcher(fixed | launch, options, slurm, root, Interruption().catch())
        at_a_time = 1 if slurm is None else _AT_A_TIME_ON_SLURM
        try:
            trials = run_trials(fitting, launcher, limits.budget_s, limits.runs, at_a_time, limits.memory)
        except KeyboardInterrupt:
            say(f"interrupted; to go on, run the same command with output_dir={shlex.quote(str(root))}")
            raise
        found = advice.from_trials(trials, command, limits.memory, root)
    advice.print_advice(found, options.json)
    return EXIT_GOOD if found.command else EXIT_FAILED


def _take_limits(settings: Settings) -> _Limits:
    memory, batch = settings.pop("memory_limit", None), settings.pop("global_batch_size", None)
    if batch and "grad_accum" in settings:
        raise BadInput("global_batch_size chooses grad_accum; drop one of them")
    return _Limits(
        memory=parse_size(memory) if memory else None,
        global_batch=whole_number("global_batch_size", batch, 1, 2**20) if batch else None,
        budget_s=parse_seconds(settings.pop("budget", "10m")),
        runs=whole_number("max_runs", settings.pop("max_runs", "8"), 2),
    )


def _take_slurm(settings: Settings, options: argparse.Namespace) -> Settings | None:
    """Leaves in `settings` what says how many ranks there are."""
    slurm = {key: settings[key] for key in SLURM_KEYS if key in settings}
    if "nodes" not in settings:
        if stray := [key for key in slurm if key != "gpus_per_node"] + options.sbatch:
            raise BadInput(f"{stray[0]} is for SLURM, so it needs nodes=N")
        return None
    refuse_without_slurm()
    for key in slurm.keys() - {"gpus_per_node"}:
        del settings[key]
    if slurm.get("gpus_per_node") == "0":
        del settings["gpus_per_node"]
        settings.setdefault("device", "cpu")
    return slurm


def _world_size(request: Request, options: argparse.Namespace, slurm: Settings | None) -> int:
    if slurm is not None:
        if request.is_local and request.config.device != "cpu":
            raise BadInput("add hardware=NAME, so that candidates are planned for the cluster's GPUs")
        return request.world_size or 1
    if not request.is_local:
        if request.world_size is None:
            raise BadInput("hardware=NAME needs world_size=N; to measure on this machine, drop hardware")
        return request.world_size
    with Checker(options.config_dir) as checker:
        [point] = compose_points([request.settings], options)
        devices = checker.count_devices(point.config)
        world_size = request.world_size or checker.with_nproc(point).nproc or 1
    if world_size > (devices or _MOST_RANKS_A_CORE * usable_cpus()):
        raise BadInput(f"this machine cannot run {world_size} ranks; to rank by the plan, add hardware=NAME")
    return world_size


def _command_start(
    fixed: Settings, options: argparse.Namespace, slurm: Settings | None, world_size: int, node_size: int
) -> list[str]:
    nodes = f"nodes={world_size // node_size}"
    if slurm is not None:
        ranks = {"nproc": str(node_size)} | slurm
        start = ["submit", nodes, *(f"{key}={text}" for key, text in ranks.items())]
        start += [f"--sbatch={option}" for option in options.sbatch]
    elif world_size > node_size:
        start = ["submit", nodes, f"gpus_per_node={node_size}"]
    else:
        start = ["run", f"nproc={world_size}"]
    start += [f"--config-dir={options.config_dir}"] if options.config_dir else []
    start += [f"--config-name={options.config_name}"] if options.config_name != "config" else []
    return ["distbench", *start, *(f"{key}={text}" for key, text in fixed.items() if key != "output_dir")]
