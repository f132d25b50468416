"""`distbench run`: one benchmark under a supervised torchrun."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from distbench.config.grid import Settings, read_settings, whole_number
from distbench.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput
from distbench.guard.progress import say
from distbench.jobs import torchrun
from distbench.jobs.checker import Checker
from distbench.jobs.points import command_parser, compose_points, output_folder, wandb_group
from distbench.jobs.summary import print_ranking
from distbench.jobs.supervise import Interruption, supervise
from distbench.results.store import refuse_existing

_DESCRIPTION = """\
Starts torchrun on this machine and supervises it, so that the run always ends with a result.json.

  nproc=N     processes; by default one for each GPU, or 2 on a CPU
  repeats=N   separate launches of the same config, in OUTPUT_DIR/repeat-1 and so on"""


def refuse_nodes(settings: Settings) -> None:
    if settings.get("nodes", "1") != "1":
        raise BadInput("nodes needs SLURM: use `distbench submit`")


def main(arguments: Sequence[str]) -> int:
    options = command_parser(
        "run", "[nproc=N] [repeats=N] [KEY=VALUE ...]", _DESCRIPTION
    ).parse_intermixed_args(arguments)
    settings = read_settings(options.overrides)
    refuse_nodes(settings)
    repeats = whole_number("repeats", settings.pop("repeats", "1"))
    if "sweep" in settings or "," in settings.get("nproc", ""):
        raise BadInput("that is a sweep: use `distbench sweep`")
    [point] = compose_points([settings], options)
    with Checker(options.config_dir) as checker:
        point = checker.with_nproc(point)
    root = output_folder(point.config, point.config.model.name)
    points = [point.placed(root)]
    if repeats > 1:
        points = [
            replace(point, repeat=number).placed(root / f"repeat-{number}").named_for_wandb(wandb_group(root))
            for number in range(1, repeats + 1)
        ]
    for folder in (root, *(point.folder for point in points)):
        refuse_existing(folder)

    interruption, worst = Interruption().catch(), 0
    for point in points:
        if interruption.received:
            return EXIT_FAILED
        if repeats > 1:
            say(f"repeat {point.repeat}/{repeats}")
        worst = max(worst, supervise(torchrun.command(point.nproc or 1), point, interruption))
        if worst == EXIT_BAD_INPUT:
            for folder in (point.folder, root):
                with suppress(OSError):
                    folder.rmdir()  # only if it is empty
            return worst
    if repeats > 1:
        print_ranking(points, root)
    return worst
