"""`distbench sweep`: a grid of benchmarks on this machine, one after another."""

from collections.abc import Sequence

from distbench.config.command_line import keys_parser
from distbench.config.grid import MAX_POINTS, expand, named_sweeps, take_repeats
from distbench.jobs.local import refuse_nodes, run_sweep
from distbench.jobs.points import Sweep, compose_points

_DESCRIPTION = """\
Runs every combination, each in its own processes and folder, and ranks them. The same command again
resumes. A sweep has at most {limit:,} points.

  KEY=A,B  KEY='range(1,9,2)'  model='glob(llama*)'   Hydra's sweep grammar, for any key and for nproc
  sweep=NAME   a named sweep: {names}
  repeats=N    separate launches of each point"""


def parse(arguments: Sequence[str]) -> Sweep:
    description = _DESCRIPTION.format(limit=MAX_POINTS, names=", ".join(named_sweeps()))
    parser = keys_parser("sweep", "[sweep=NAME] [KEY=A,B ...] output_dir=DIR [--retry]", description)
    parser.add_argument("--retry", "--retry-failed", action="store_true", help="run failed points again too")
    parser.add_argument("--dry-run", action="store_true", help="check the points and list those left to run")
    options, settings, files = parser.parse_keys(arguments)
    repeats = take_repeats(settings)
    grid = expand(settings, files.directory, repeats)
    refuse_nodes(grid)
    return Sweep(compose_points(grid, files), files, repeats, options.retry, options.dry_run)


def main(arguments: Sequence[str]) -> int:
    return run_sweep(parse(arguments))
