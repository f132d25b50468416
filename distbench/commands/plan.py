"""`distbench plan`: memory and speed before any GPU is booked."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from distbench.common.console import print_lines
from distbench.common.secrets import redact
from distbench.config.command_line import keys_parser
from distbench.config.compose import choices
from distbench.config.grid import whole_number
from distbench.errors import EXIT_GOOD
from distbench.jobs.points import fewest_ranks
from distbench.search.request import MAX_WORLD_SIZE, Request, read_request
from distbench.views.plan import plan_lines

_DESCRIPTION = """\
Runs one step of the real model on fake tensors, as rank 0 of a fake group, and estimates its peak memory,
its communication and its speed. It needs no GPU and no weights.

  world_size=N     ranks in all; by default 1, or as many as the degrees need
  hardware=NAME    {names}, or your own DIR/hardware/NAME.yaml; this machine by default
  hardware.KEY=V   as in hardware.memory=40GiB or hardware.gpus_per_node=4"""


def parse(arguments: Sequence[str]) -> tuple[Request, bool]:
    description = _DESCRIPTION.format(names=", ".join(choices("hardware")))
    parser = keys_parser("plan", "[KEY=VALUE ...] world_size=N [hardware=NAME] [--json]", description)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options, settings, files = parser.parse_keys(arguments)
    return read_request(settings, files), options.json


def main(arguments: Sequence[str]) -> int:
    request, as_json = parse(arguments)
    request.files.add_to_path()
    from distbench.plan.batch_size import plan_as_asked  # only now, so that bad keys are refused at once

    world_size = request.world_size or whole_number(
        "world_size", str(fewest_ranks(request.config)), 1, MAX_WORLD_SIZE
    )
    with redirect_stdout(sys.stderr):  # a model's prints must not mix with the JSON
        plan = plan_as_asked(request.config, request.find_hardware(world_size), world_size)
    if as_json:
        print(json.dumps(redact(asdict(plan)), indent=1))
    else:
        print_lines(redact(plan_lines(plan)))
    return EXIT_GOOD
