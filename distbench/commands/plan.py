"""`distbench plan`: memory, speed and cost before any GPU is booked."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace

from distbench.common.console import print_lines
from distbench.common.meter import counting
from distbench.common.secrets import redact
from distbench.config.command_line import ConfigFiles, Settings, keys_parser
from distbench.config.compose import choices
from distbench.config.degrees import largest_divisor, rows_a_rank
from distbench.config.grid import expand, take_global_batch, whole_number
from distbench.config.rules import parse_config
from distbench.config.schema import Config
from distbench.errors import EXIT_GOOD, BadInput
from distbench.jobs.points import fewest_ranks, refusal
from distbench.results.origin import Origin, add_origin_option, read_origin
from distbench.results.plan import Plan, with_budget
from distbench.search.request import MAX_WORLD_SIZE, Request, read_request
from distbench.views.plan import plan_lines
from distbench.views.plan_table import table_lines

MOST_PLANS = 64  # of one table
_DESCRIPTION = """\
Runs one step of the real model on fake tensors, as rank 0 of a fake group, and estimates its peak memory,
its communication, its speed and its cost. It needs no GPU and no weights, and launches nothing.
KEY=A,B prints one table over those values, as in world_size=8,16,64.

  world_size=N          ranks in all; by default 1, or as many as the degrees need
  global_batch_size=N   sequences a step over all ranks; grad_accum makes up for smaller batches
  tokens=N              the size of the job, as in 10B, for its hours and GPU-hours
  hardware.price=P      the price of one GPU for an hour, for its cost
  hardware.KEY=V        as in hardware.memory=40GiB or hardware.gpus_per_node=4
  hardware=NAME         this machine by default, your own DIR/hardware/NAME.yaml, or one of:
                        {names}"""


@dataclass(frozen=True)
class Question:
    """One plan to make."""

    swept: Settings  # how it differs from the others of its table
    request: Request
    global_batch: int | None
    keeps_batch: bool  # the user gave batch_size, so only grad_accum makes up the global batch


def parse(arguments: Sequence[str]) -> tuple[list[Question], bool]:
    description = _DESCRIPTION.format(names=", ".join(choices("hardware")))
    usage = "[KEY=VALUE ...] world_size=N [hardware=NAME] [--from FILE_OR_RUN] [--json]"
    parser = keys_parser("plan", usage, description)
    parser.add_argument("--json", action="store_true", help="print the plan as JSON, or a list of plans")
    add_origin_option(parser, "start from its settings, and calibrate by a run's speed")
    options, settings, files = parser.parse_keys(arguments)
    origin, grid = read_origin(options.origin, files), expand(settings, files.directory, 1)
    if len(grid) > MOST_PLANS:
        raise BadInput(
            f"that is {len(grid):,} plans, beyond the limit of {MOST_PLANS}; `distbench tune` searches"
        )
    keys = dict.fromkeys(key for point in grid for key in point)
    swept = [key for key in keys if len({point.get(key) for point in grid}) > 1]
    return [read_plan_question(point, swept, files, origin) for point in grid], options.json


def read_plan_question(
    settings: Settings, keys: list[str], files: ConfigFiles, origin: Origin | None
) -> Question:
    swept = {key: settings[key] for key in keys if key in settings}
    given = {key.lstrip("+"): text for key, text in settings.items()}
    try:
        if (global_batch := take_global_batch(given)) is None:
            return Question(swept, read_request(settings, files, origin), None, True)
        rest = {key: text for key, text in settings.items() if key.lstrip("+") != "global_batch_size"}
        inherited = origin.settings if origin else {}
        if "parallel.sync_micro_steps" in given | inherited:
            rest["grad_accum"] = "2"  # for its rule, until the real number is known
        request = read_request(rest, files, origin)
        keeps_batch = given.get("batch_size", "auto") != "auto"
        return Question(swept, request, global_batch, keeps_batch)
    except BadInput as error:
        raise refusal(swept, error) from None


def main(arguments: Sequence[str]) -> int:
    questions, as_json = parse(arguments)
    questions[0].request.files.add_to_path()
    with redirect_stdout(sys.stderr):  # a model's prints must not mix with the JSON
        answers = [(each.swept, answer(each)) for each in counting("planning", questions)]
    refused = [refusal(swept, plan) for swept, plan in answers if isinstance(plan, BadInput)]
    if len(refused) == len(answers):
        raise refused[0]
    if len(answers) == 1 and isinstance(plan := answers[0][1], Plan):
        if as_json:
            print(json.dumps(redact(asdict(plan)), indent=1))
        else:
            print_lines(redact(plan_lines(plan)))
    elif as_json:
        rows = [
            {"swept": swept} | (asdict(plan) if isinstance(plan, Plan) else {"refused": str(plan)})
            for swept, plan in answers
        ]
        print(json.dumps(redact(rows), indent=1))
    else:
        print_lines(redact(table_lines(answers)))
    return EXIT_GOOD


def answer(question: Question) -> Plan | BadInput:
    # Only now, so that bad keys are refused at once.
    from distbench.plan.batch_size import choose_batch, plan_as_asked

    request = question.request
    try:
        world_size = request.world_size or whole_number(
            "world_size", str(fewest_ranks(request.config)), 1, MAX_WORLD_SIZE
        )
        config, hardware = request.config, request.find_hardware(world_size)
        if question.global_batch:
            if config.batch_size == "auto":
                config = replace(config, batch_size=choose_batch(config, hardware, world_size)[0])
            config = _with_global_batch(config, question.global_batch, world_size, question.keeps_batch)
        return with_budget(plan_as_asked(config, hardware, world_size), request.tokens)
    except BadInput as error:
        return error


def _with_global_batch(config: Config, global_batch: int, world_size: int, keeps_batch: bool) -> Config:
    """A batch size that the user did not give is only an upper limit."""
    each = rows_a_rank(global_batch, math.ceil(world_size / config.parallel.ranks_a_batch))
    rows = largest_divisor(each, config.rows) if config.trains else each
    if keeps_batch and rows != config.rows:
        asked = f"global_batch_size={global_batch}"
        raise BadInput(f"batch_size={config.rows} does not make up the {each} sequence(s) a rank of {asked}")
    parallel = replace(config.parallel, sync_micro_steps=config.parallel.sync_micro_steps or rows == each)
    return parse_config(asdict(replace(config, batch_size=rows, grad_accum=each // rows, parallel=parallel)))
