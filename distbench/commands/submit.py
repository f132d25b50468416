"""`distbench submit`: a run as a SLURM job, or a sweep as a job array, through slurm/distbench.sbatch."""

from collections.abc import Sequence

from distbench.config.command_line import keys_parser
from distbench.config.grid import expand, take_repeats
from distbench.jobs.booking import SLURM_KEYS, Slurm, add_slurm_options
from distbench.jobs.points import Sweep, compose_points
from distbench.jobs.submit import submit

_DESCRIPTION = """\
Sends a run to SLURM as a job, or a sweep as a job array, and prints the job id last. The same sweep
again submits only what is left, or shows the ranked table if nothing is.

  nodes=N           may be swept: each value gets its own array
  gpus_per_node=G   by default nproc, or 1; 0 for CPU nodes; h100:4 with a type
  nproc=N           processes a node; by default one for each GPU, or 1
  cpus_per_node=N   share nodes with other jobs; by default a job takes its nodes and their memory whole
  partition= account= time= qos= constraint= reservation= mem= job_name=    as for sbatch
  setup=FILE        a shell file that the job reads first, for `module load`
  rank_prefix=WORDS a command that starts each node's ranks, such as 'apptainer exec --nv image.sif'
  rank_python=PATH  the ranks' Python, if a container has its own
  max_parallel=N    array tasks at a time
  sweep=NAME repeats=N KEY=A,B    as for `distbench sweep`"""


def parse(arguments: Sequence[str]) -> tuple[Sweep, Slurm, bool]:
    """Returns what to launch, what to ask of SLURM, and whether it is a sweep and not one run."""
    parser = keys_parser("submit", "nodes=N [gpus_per_node=G] [KEY=VALUE ...] [--dry-run]", _DESCRIPTION)
    parser.add_argument("--retry", "--retry-failed", action="store_true", help="run failed points again too")
    parser.add_argument("--dry-run", action="store_true", help="check, and print the script and the command")
    add_slurm_options(parser)
    options, settings, files = parser.parse_keys(arguments)
    keys = {key: settings.pop(key) for key in SLURM_KEYS if key in settings}
    slurm = Slurm(keys, options.sbatch, options.srun)
    repeats = take_repeats(settings)
    points = compose_points(expand(settings, files.directory, repeats), files)
    is_sweep = len(points) * repeats > 1 or "sweep" in settings
    return Sweep(points, files, repeats, options.retry, options.dry_run), slurm, is_sweep


def main(arguments: Sequence[str]) -> int:
    return submit(*parse(arguments))
