"""`distbench tune`: the fastest configuration that fits."""

from collections.abc import Sequence

from distbench.common.units import parse_seconds, parse_size
from distbench.config.command_line import Settings, keys_parser
from distbench.config.grid import whole_number
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.jobs.booking import SLURM_KEYS, Slurm, add_slurm_options
from distbench.results.meshes import DEGREE_KEYS
from distbench.search.advice import print_advice
from distbench.search.request import Request, read_request
from distbench.search.space import Choices, take_choices, takes_degrees
from distbench.search.tune import Limits, tune

_DESCRIPTION = """\
Searches batch_size, checkpointing, parallel.reshard_after_forward, the HSDP shape, model.wrap, recipe,
and the degrees parallel.tensor, parallel.context and parallel.expert.
It plans the candidates, measures the most promising, and checks the winner's accuracy.
Any of those keys that you set stays as it is; KEY=A,B limits the search to those values.

  memory_limit=SIZE      the most tensor memory a rank; by default what the device has
  global_batch_size=N    sequences a step over all ranks; grad_accum makes up for smaller batches
  budget=10m max_runs=8  limits on measuring

  nproc=N                          measure on this machine (the default)
  nodes=N gpus_per_node=G          measure through SLURM, with the keys of `distbench submit`
  hardware=NAME world_size=N       measure nothing, and rank by the plan alone"""


def parse(arguments: Sequence[str]) -> tuple[Request, Choices, Limits, Slurm | None, bool]:
    parser = keys_parser("tune", "[KEY=VALUE ...] [memory_limit=SIZE] [--json]", _DESCRIPTION)
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    add_slurm_options(parser)
    options, settings, files = parser.parse_keys(arguments)
    limits = _take_limits(settings)
    typed = take_choices(settings, files.directory)
    slurm = _take_slurm(settings, options.sbatch, options.srun)
    if any(key.startswith("tuned.") for key in settings):
        typed.setdefault("recipe", ["tuned"])
    # Each searched key has one of its values for now, since the rules of the others may depend on it.
    first = {key: values[-1] for key, values in typed.items() if key != "parallel.replicate"}
    if "parallel" in typed and any(first.get(key, "1") != "1" for key in DEGREE_KEYS):
        first["parallel"] = max(typed["parallel"], key=lambda name: takes_degrees(name, trains=True))
    request = read_request(settings | first, files)
    if request.config.accuracy is not True:
        raise BadInput("tune decides which runs check accuracy; drop that key")
    return request, typed, limits, slurm, options.json


def main(arguments: Sequence[str]) -> int:
    request, typed, limits, slurm, as_json = parse(arguments)
    advice = tune(request, typed, limits, slurm)
    print_advice(advice, as_json)
    return EXIT_GOOD if advice.command else EXIT_FAILED


def _take_limits(settings: Settings) -> Limits:
    memory, batch = settings.pop("memory_limit", None), settings.pop("global_batch_size", None)
    if batch and "grad_accum" in settings:
        raise BadInput("global_batch_size chooses grad_accum; drop one of them")
    return Limits(
        memory=parse_size(memory) if memory else None,
        global_batch=whole_number("global_batch_size", batch, 1, 2**20) if batch else None,
        budget_s=parse_seconds(settings.pop("budget", "10m")),
        runs=whole_number("max_runs", settings.pop("max_runs", "8"), 2),
    )


def _take_slurm(settings: Settings, sbatch: list[str], srun: list[str]) -> Slurm | None:
    """Removes SLURM's keys from `settings`, apart from those that say how many ranks there are."""
    slurm = Slurm({key: settings[key] for key in SLURM_KEYS if key in settings}, sbatch, srun)
    if "nodes" not in settings:
        if stray := [key for key in slurm.keys if key != "gpus_per_node"] + sbatch + srun:
            raise BadInput(f"{stray[0]} is for SLURM, so it needs nodes=N")
        return None
    for key in slurm.keys:
        del settings[key]
    if slurm.gpus:
        settings["gpus_per_node"] = str(slurm.gpus)
    elif slurm.gpus == 0:
        settings.setdefault("device", "cpu")
    return slurm
