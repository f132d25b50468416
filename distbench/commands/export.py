"""`distbench export`: a run's settings for a real training job."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import yaml

from distbench.commands.plan import Question, answer, read_plan_question
from distbench.common.console import say
from distbench.common.meter import counting
from distbench.config.command_line import keys_parser
from distbench.config.compose import load_config, load_group
from distbench.config.hardware import Hardware, parse_hardware
from distbench.config.schema import Config
from distbench.errors import EXIT_GOOD, BadInput
from distbench.export import remarks, to_python, to_yaml
from distbench.export.gaps import TARGETS, find_gaps
from distbench.results.origin import add_origin_option, read_origin
from distbench.results.plan import Plan

_DESCRIPTION = """\
Prints the settings of a run for a real training job, and nothing else on standard output.
A comment names whatever the target cannot express, with its planned cost.

  --to accelerate   a config for `accelerate launch --config_file`
  --to trainer      YAML for transformers' TrainingArguments
  --to python       a script for torchrun, around distbench.parallelize

  world_size=N      ranks in all
  hardware=NAME     what the costs are planned for, and what `auto` follows; this machine by default"""
_STAND_IN, _NODE = "h100", 8
_USE = {
    "accelerate": "Use it with: accelerate launch --config_file THIS_FILE train.py",
    "trainer": "Use it with: TrainingArguments(output_dir=..., **yaml.safe_load(open(THIS_FILE)))",
    "python": "Start it with: torchrun {nodes}--nproc-per-node {each} THIS_FILE",
}


def parse(arguments: Sequence[str]) -> tuple[Question, str]:
    parser = keys_parser("export", "[KEY=VALUE ...] world_size=N --to TARGET", _DESCRIPTION)
    parser.add_argument("--to", choices=TARGETS, required=True, help="the form to print")
    add_origin_option(parser, "start from its settings")
    options, settings, files = parser.parse_keys(arguments)
    question = read_plan_question(settings, [], files, read_origin(options.origin, files))
    request = question.request
    if not request.config.trains:
        raise BadInput(f"export is for a training job, and this is task={request.config.task}")
    if request.world_size is None:
        raise BadInput("export needs world_size=N, the number of ranks of the job")
    if request.is_local and request.config.device != "cpu" and request.world_size % _NODE == 0:
        request = replace(request, hardware={"gpus_per_node": _NODE} | request.hardware)
    return replace(question, request=request), options.to


def main(arguments: Sequence[str]) -> int:
    question, target = parse(arguments)
    question.request.files.add_to_path()
    with redirect_stdout(sys.stderr):  # a model's prints must not mix with the file
        text = _export(question, target)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(encoding="utf-8")  # as Python and accelerate read it, whatever the locale
    print(text, end="")
    return EXIT_GOOD


def _export(question: Question, target: str) -> str:
    request, plan = question.request, _plan(question)
    hardware, ranks = parse_hardware(plan.hardware), plan.world_size
    config, nodes = _resolved(request.config, plan), max(1, ranks // hardware.gpus_per_node)
    gaps = find_gaps(config, plan.levers, ranks, target)
    priced = [(gap, _replan(left, hardware, ranks)) for gap, left in counting("planning the costs", gaps)]
    nearest = gaps[-1][1] if gaps else config
    defaults = load_config(["model=hf", "model.hub=any", "wandb.mode=disabled"])
    lost = {gap.asked for gap, _ in gaps if target == "python"}
    levers = [lever for lever in plan.levers if f"tuned.{lever}=true" not in lost]
    keys = to_python.model_keys(nearest if target == "python" else config, levers, defaults)
    use = _USE[target].format(nodes=f"--nnodes {nodes} " * (nodes > 1), each=ranks // nodes)
    said = [f"Written by distbench export. {use}", *_on_auto(request.config, plan)]
    said += remarks.on_gaps(plan, priced, keys, target)
    comment = remarks.as_comment(
        [*said, *remarks.on_the_rest(nearest, plan, request.settings, target, nodes)]
    )
    if isinstance(written := priced[-1][1] if priced else plan, Plan) and not written.fits:
        say(f"warning: as written, the job is planned not to fit {hardware.name}")
    if target == "python":
        from distbench.plan.outline import find_outline

        outline = find_outline(nearest, hardware, ranks)
        return to_python.script(nearest, levers, keys, outline, request.settings, comment)
    values = (
        to_yaml.for_trainer(nearest) if target == "trainer" else to_yaml.for_accelerate(nearest, ranks, nodes)
    )
    return comment + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _plan(question: Question) -> Plan:
    """What only a GPU can do is planned for one, if this machine has none."""
    request, plan = question.request, answer(question)
    if isinstance(plan, BadInput) and request.is_local and request.config.device != "cpu":
        gpu = load_group("hardware", _STAND_IN) | {"name": _STAND_IN} | request.hardware
        plan = answer(replace(question, request=replace(request, hardware=gpu)))
    if isinstance(plan, BadInput):
        raise plan
    return plan


def _replan(config: Config, hardware: Hardware, world_size: int) -> Plan | BadInput:
    from distbench.plan.estimate import make_plan

    try:
        return make_plan(config, hardware, world_size)
    except BadInput as error:
        return error


def _resolved(config: Config, plan: Plan) -> Config:
    """With what the plan has worked out. The device stays open, since the job may run on another machine."""
    found = {key: plan.config[key] for key in ("batch_size", "grad_accum", "seq_len", "precision")}
    parallel = replace(config.parallel, sync_micro_steps=plan.config["parallel"]["sync_micro_steps"])
    if parallel.name == "ddp" and plan.idle_parameters:  # a run finds that out by itself
        parallel = replace(parallel, find_unused_parameters=True)
    if parallel.traits.takes_replicate:
        parallel = replace(parallel, replicate=plan.axes["dp_replicate"])
    quirks = {
        key: plan.config["model"][key] for key in ("wrap", "eager_methods", "eager_random", "tensor_plan")
    }
    return replace(config, **found, parallel=parallel, model=replace(config.model, **quirks))


def _on_auto(config: Config, plan: Plan) -> list[str]:
    if config.precision != "auto" or config.device == "cpu" or plan.hardware["device"] != "cpu":
        return []
    note = "precision=auto is fp32 on this machine, which has no GPU; for GPUs, add hardware=NAME"
    say(f"note: {note}")
    return [f"Note that {note}."]
