"""`distbench submit`: a run as a SLURM job, or a sweep as a job array, through slurm/distbench.sbatch."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from distbench.compose import conf_dir
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.jobs.checker import Checker
from distbench.jobs.grid import Settings, expand, read_settings, whole_number
from distbench.jobs.points import (
    MAX_PROCESSES_A_NODE,
    Point,
    add_retry_option,
    command_parser,
    compose_points,
    is_due,
    output_folder,
    place_points,
    refusal,
    stored_result,
)
from distbench.jobs.progress import say
from distbench.jobs.ranking import print_ranking
from distbench.results.secrets import redact
from distbench.results.store import refuse_existing
from distbench.results.table import plain

_DESCRIPTION = """\
Sends a run to SLURM as a job, or a sweep as a job array, and prints the job id last. The same sweep
again submits only what is left, or shows the ranked table if nothing is.

  nodes=N           may be swept: each value gets its own array
  gpus_per_node=G   by default nproc, or 1; 0 for CPU nodes
  nproc=N           processes a node; by default one for each GPU, or 1
  cpus_per_node=N   share nodes with other jobs; by default a job takes its nodes whole
  partition= account= time= qos= constraint= reservation= mem= job_name=    as for sbatch
  setup=FILE        a shell file that the job reads first, for `module load`
  max_parallel=N    array tasks at a time
  sweep=NAME repeats=N KEY=A,B    as for `distbench sweep`"""

_PASSED_ON = ("partition", "account", "time", "qos", "constraint", "reservation", "mem", "job_name")
_SLURM_KEYS = (*_PASSED_ON, "gpus_per_node", "cpus_per_node", "setup", "max_parallel")
_MOST_TASKS = 1000  # in one array; SLURM's default MaxArraySize is 1001
_SBATCH_LIMIT_S = 180


def sbatch_file() -> Path:
    return conf_dir().parent / "slurm" / "distbench.sbatch"


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("submit", "nodes=N [gpus_per_node=G] [KEY=VALUE ...] [--dry-run]", _DESCRIPTION)
    add_retry_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="check, and print the script and the command")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--nice"
    )
    options = parser.parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    slurm = {key: settings.pop(key) for key in _SLURM_KEYS if key in settings}
    repeats = whole_number("repeats", settings.pop("repeats", "1"))
    grid = expand(settings, options.config_dir, repeats)
    points, gpus = _fit_to_nodes(compose_points(grid, options), slurm)
    sbatch = ["sbatch", "--parsable", *_resources(slurm, gpus), *options.sbatch]
    variables = _variables(slurm)
    throttle = f"%{whole_number('max_parallel', slurm['max_parallel'])}" if "max_parallel" in slurm else ""
    first, is_sweep = points[0].config, len(points) * repeats > 1 or "sweep" in settings
    root = Path(first.output_dir or "outputs/NEW").expanduser().absolute()
    if "\\" in str(root):
        raise BadInput(f"SLURM cannot write a log to a path with a backslash: {root}")
    if not is_sweep:
        refuse_existing(root)
    if not options.dry_run and not shutil.which("sbatch"):
        raise BadInput("sbatch is not on the PATH; submit from a login node, or look with --dry-run")

    def place() -> tuple[list[Point], list[Point]]:
        placed = place_points(points, root, repeats) if is_sweep else [points[0].placed(root)]
        return placed, [point for point in placed if is_due(stored_result(point), options.retry)]

    placed, due = place()
    if not due:
        return EXIT_GOOD if print_ranking(placed, root) else EXIT_FAILED
    with Checker(options.config_dir) as checker:
        checker.check(due, here=False)
    if not options.dry_run:
        root = output_folder(first, "sweep" if is_sweep else first.model.name).absolute()
        placed, due = place()
    if options.dry_run:
        print(sbatch_file().read_text())
    else:
        say(f"submitting {len(due)} of {len(placed)} point(s); results and logs go to {root}")
    log = f"--output={str(root).replace('%', '%%')}/slurm-{'%A_%a' if is_sweep else '%j'}.log"
    for tasks in _arrays(due):
        command = [*sbatch, f"--nodes={tasks[0].nodes}", log]
        if is_sweep:
            listing = root / "points.json" if options.dry_run else _write_tasks(tasks, root)
            command += [f"--array=0-{len(tasks) - 1}{throttle}", str(sbatch_file()), f"--points={listing}"]
            command += ["--retry"] if options.retry else []
        else:
            command += [str(sbatch_file()), *_task(tasks[0])]
        if options.dry_run:
            _show(variables, command, tasks if is_sweep else [])
        else:
            print(_submit(command, variables), flush=True)
    return EXIT_GOOD


def _fit_to_nodes(points: list[Point], slurm: Settings) -> tuple[list[Point], int]:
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


def _arrays(points: Sequence[Point]) -> list[list[Point]]:
    """The tasks of one array all have the same number of nodes."""
    by_nodes: dict[int, list[Point]] = {}
    for point in points:
        by_nodes.setdefault(point.nodes, []).append(point)
    return [
        alike[at : at + _MOST_TASKS]
        for alike in by_nodes.values()
        for at in range(0, len(alike), _MOST_TASKS)
    ]


def _task(point: Point) -> list[str]:
    return [f"nproc={point.nproc}", *point.arguments]


def _write_tasks(tasks: Sequence[Point], root: Path) -> Path:
    """A new file each time, since queued tasks still read the last one. Only its owner may read it."""
    try:
        descriptor, name = tempfile.mkstemp(prefix="points-", suffix=".json", dir=root)
        with open(descriptor, "w") as stream:
            json.dump([_task(point) for point in tasks], stream, indent=1)
    except OSError as error:
        raise BadInput(f"cannot write to {root}: {error.strerror}") from None
    return Path(name)


def _show(variables: dict[str, str], command: list[str], tasks: Sequence[Point]) -> None:
    for index, point in enumerate(tasks):
        print(plain(f"# task {index}: {point.title}".replace("\n", " ")))
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    print(plain(f"{assignments} {shlex.join(redact(command))}"))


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
