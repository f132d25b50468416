"""`distbench plan`: memory and speed before any GPU is booked."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

from distbench.common.console import print_lines
from distbench.common.secrets import redact
from distbench.common.units import format_size
from distbench.config.compose import choices
from distbench.config.grid import read_settings
from distbench.errors import EXIT_GOOD
from distbench.jobs.points import command_parser
from distbench.results.plan import Plan
from distbench.search.request import read_request
from distbench.views.table import describe_run

_DESCRIPTION = """\
Runs one step of the real model on fake tensors, as rank 0 of a fake group, and estimates its peak memory,
its communication and its speed. It needs no GPU and no weights.

  world_size=N     ranks in all; 1 by default
  hardware=NAME    {names}, or your own DIR/hardware/NAME.yaml; this machine by default
  hardware.KEY=V   as in hardware.memory=40GiB or hardware.gpus_per_node=4"""


def main(arguments: Sequence[str]) -> int:
    description = _DESCRIPTION.format(names=", ".join(choices("hardware")))
    parser = command_parser("plan", "[KEY=VALUE ...] world_size=N [hardware=NAME] [--json]", description)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    options = parser.parse_intermixed_args(arguments)
    request = read_request(read_settings(options.overrides), options)
    from distbench.plan.estimate import make_plan  # only now, so that a mistyped key is refused at once

    world_size = request.world_size or 1
    with redirect_stdout(sys.stderr):  # a model's prints must not mix with the JSON
        plan = make_plan(request.config, request.find_hardware(world_size), world_size)
    if options.json:
        print(json.dumps(redact(asdict(plan)), indent=1))
    else:
        print_lines(redact(_lines(plan)))
    return EXIT_GOOD


def _lines(plan: Plan) -> list[str]:
    config, hardware = plan.config, plan.hardware
    rows = [("peak memory, worst rank", f"{format_size(plan.peak_memory_bytes):>11}  in {plan.peak_phase}")]
    rows += [(f"  {kind}", f"{format_size(size):>11}") for kind, size in plan.memory_breakdown.items()]
    if plan.reserved_memory_bytes:
        rows.append(("reserved by the allocator", f"{format_size(plan.reserved_memory_bytes):>11}  or more"))
    spare = plan.usable_memory_bytes - plan.peak_memory_bytes
    verdict = (
        f"yes, with {format_size(spare)} to spare" if plan.fits else f"NO, {format_size(-spare)} too much"
    )
    rows.append(("fits", f"{verdict} ({format_size(plan.usable_memory_bytes)} usable a rank)"))
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in plan.collective_bytes.items())
    rows.append(
        ("communicated a step", f"{format_size(plan.communicated_bytes)}: {parts}" if parts else "nothing")
    )
    for arm, speed in (("eager", plan.eager), ("compiled", plan.compiled)):
        if speed and speed.step_ms:
            rate = speed.tokens_per_s
            tokens = f"{rate:,.0f} tokens/s ({rate / plan.world_size:,.0f} a rank), " if rate else ""
            rows.append((f"estimated speed, {arm}", f"{tokens}{speed.step_ms:,.1f} ms a step"))
        elif speed:
            rows.append((f"estimated speed, {arm}", "unknown: the hardware lacks a rate that it needs"))
    notes = list(plan.notes)
    if plan.fits and (plan.reserved_memory_bytes or 0) > plan.usable_memory_bytes:
        notes.append("the allocator may have to free and retry, which slows steps down")
    if not plan.fits:
        notes.append("`distbench tune` with the same keys finds what would fit")
    recipe = f"tuned ({', '.join(plan.levers)})" if plan.levers else "stock"
    return [
        f"{describe_run(config, plan.parameters)}, on {plan.world_size} x {hardware['name']}",
        f"{config['parallel']['name']}, checkpointing {config['checkpointing']}, recipe {recipe}",
        "Every figure is an estimate from a step on fake tensors, and none is a measurement.",
        "",
        *(f"{label:<27}{text}" for label, text in rows),
        "",
        *(f"{'' if index else 'leaves out':<12}{text}" for index, text in enumerate(plan.leaves_out)),
        *(f"{'note':<12}{note}" for note in notes),
    ]
