"""`distbench submit`: a run as a SLURM job, or a sweep as a job array, through slurm/distbench.sbatch."""

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from distbench.common.secrets import redact
from distbench.config.grid import expand, read_settings, whole_number
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.guard.progress import say
from distbench.jobs.checker import Checker
from distbench.jobs.points import (
    Point,
    add_retry_option,
    command_parser,
    compose_points,
    is_due,
    output_folder,
    place_points,
    stored_result,
)
from distbench.jobs.summary import print_ranking
from distbench.jobs.sbatch import SLURM_KEYS, fit_to_nodes, sbatch_file, sbatch_of, write_tasks
from distbench.results.store import refuse_existing
from distbench.views.table import plain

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

_MOST_TASKS = 1000  # in one array; SLURM's default MaxArraySize is 1001


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("submit", "nodes=N [gpus_per_node=G] [KEY=VALUE ...] [--dry-run]", _DESCRIPTION)
    add_retry_option(parser)
    parser.add_argument("--dry-run", action="store_true", help="check, and print the script and the command")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--nice"
    )
    options = parser.parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    slurm = {key: settings.pop(key) for key in SLURM_KEYS if key in settings}
    repeats = whole_number("repeats", settings.pop("repeats", "1"))
    grid = expand(settings, options.config_dir, repeats)
    points, gpus = fit_to_nodes(compose_points(grid, options), slurm)
    sbatch = sbatch_of(slurm, gpus, options.sbatch)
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
    with Checker(options.config_dir) as checker:
        checker.check(due, here=False)
        checker.warn_of_changed_files(placed, options.retry)
    if not due:
        return EXIT_GOOD if print_ranking(placed, root) else EXIT_FAILED
    if not options.dry_run:
        root = output_folder(first, "sweep" if is_sweep else first.model.name).absolute()
        placed, due = place()
    if options.dry_run:
        print(sbatch_file().read_text())
    else:
        say(f"submitting {len(due)} of {len(placed)} point(s); results and logs go to {root}")
    for tasks in _arrays(due):
        if is_sweep:
            listing = root / "points.json" if options.dry_run else write_tasks(tasks, root)
            command = sbatch.array(tasks, root, listing) + (["--retry"] if options.retry else [])
        else:
            command = sbatch.job(tasks[0], root)
        if options.dry_run:
            _show(sbatch.variables, command, tasks if is_sweep else [])
        else:
            print(sbatch.send(command), flush=True)
    return EXIT_GOOD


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


def _show(variables: dict[str, str], command: list[str], tasks: Sequence[Point]) -> None:
    for index, point in enumerate(tasks):
        print(plain(f"# task {index}: {point.title}".replace("\n", " ")))
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    print(plain(f"{assignments} {shlex.join(redact(command))}"))
