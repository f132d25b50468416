"""`distbench tune`: the fastest or cheapest configuration that fits."""

from collections.abc import Sequence

from distbench.config.command_line import Settings, keys_parser
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.jobs.booking import SLURM_KEYS, Slurm, add_slurm_options
from distbench.results.origin import add_origin_option, read_origin
from distbench.search.question import Question, read_question
from distbench.search.ranking import print_advice
from distbench.search.tune import tune

_DESCRIPTION = """\
Searches batch_size, checkpointing, parallel.reshard_after_forward, the HSDP shape, model.wrap, recipe,
and the degrees parallel.tensor, parallel.context and parallel.expert.
It plans the candidates, measures the most promising, and checks the winner's accuracy.
Any of those keys that you set stays as it is; KEY=A,B limits the search to those values.
checkpoint_share=A,B and compile=A,B are searched too.

  memory_limit=SIZE      the most tensor memory a rank; by default what the device has
  global_batch_size=N    sequences a step over all ranks; without it, tune may change the training
  budget=10m max_runs=8  limits on measuring
  tokens=N               the size of the job, as in 10B, for the hours of each candidate
  hardware.price=P       the price of one GPU for an hour, for the cost of each
  objective=speed|cost   what ranks the candidates of several world sizes

  nproc=N                          measure on this machine (the default)
  nodes=N gpus_per_node=G          submit jobs to SLURM, with the keys of `distbench submit`
  hardware=NAME world_size=N,...   measure nothing, and rank by the plan alone"""


def parse(arguments: Sequence[str]) -> tuple[Question, bool]:
    parser = keys_parser(
        "tune", "[KEY=VALUE ...] [memory_limit=SIZE] [--from FILE_OR_RUN] [--json]", _DESCRIPTION
    )
    parser.add_argument("--json", action="store_true", help="print the ranking as JSON")
    add_origin_option(parser, "tune it, and show it as a row of its own")
    add_slurm_options(parser)
    options, settings, files = parser.parse_keys(arguments)
    slurm = _take_slurm(settings, options.sbatch, options.srun)
    return read_question(settings, files, slurm, read_origin(options.origin, files)), options.json


def main(arguments: Sequence[str]) -> int:
    question, as_json = parse(arguments)
    advice = tune(question)
    print_advice(advice, as_json)
    return EXIT_GOOD if advice.command else EXIT_FAILED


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
