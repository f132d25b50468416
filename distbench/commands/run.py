"""`distbench run`: one benchmark under a supervised torchrun."""

from collections.abc import Sequence

from distbench.config.command_line import keys_parser
from distbench.config.grid import take_repeats
from distbench.errors import BadInput
from distbench.jobs.local import refuse_nodes, run_repeats
from distbench.jobs.points import Sweep, compose_points
from distbench.results.origin import add_origin_option, read_origin, with_origin

_DESCRIPTION = """\
Starts torchrun on this machine and supervises it, so that the run always ends with a result.json.

  nproc=N     processes; by default one for each GPU, or on a CPU 2 or as many as the degrees need
  repeats=N   separate launches of the same config, in OUTPUT_DIR/repeat-1 and so on"""


def parse(arguments: Sequence[str]) -> Sweep:
    parser = keys_parser("run", "[nproc=N] [repeats=N] [KEY=VALUE ...] [--from FILE_OR_RUN]", _DESCRIPTION)
    add_origin_option(parser, "start from its settings")
    options, settings, files = parser.parse_keys(arguments)
    if origin := read_origin(options.origin, files):
        if origin.nodes > 1 and "nproc" not in settings:
            spans = "ran on" if origin.results else "is for"
            raise BadInput(
                f"{origin.path} {spans} {origin.nodes} nodes; add nproc=N to run it on this machine"
            )
        ranks = {"nproc": str(origin.world_size)} if origin.world_size else {}
        settings = ranks | with_origin(settings, origin)
    refuse_nodes([settings])
    repeats = take_repeats(settings)
    if "sweep" in settings or "," in settings.get("nproc", ""):
        raise BadInput("that is a sweep: use `distbench sweep`")
    return Sweep(compose_points([settings], files), files, repeats)


def main(arguments: Sequence[str]) -> int:
    return run_repeats(parse(arguments))
