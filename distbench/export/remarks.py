"""The comment above an export: what it leaves out, what that costs, and what is left to the user."""

import shlex
import textwrap
from collections.abc import Sequence

from distbench.common.secrets import redact
from distbench.common.units import format_size
from distbench.config.command_line import Settings, as_words
from distbench.config.keys import Role, is_among
from distbench.config.live_keys import is_of_the_model
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.export.gaps import Gap
from distbench.results.plan import Plan
from distbench.results.setups import flatten, show

_WIDTH = 108
_OF_MEASURING = (*(Role.BOOKKEEPING | Role.HARMLESS).keys, "routing", "compile.cache")
_OF_THE_SCRIPT = ("model", "size", "data", "packing", "attention", "lora", "seq_len")
_OF_THE_STEP = ("batch_size", "grad_accum", "optimizer", "learning_rate", "max_grad_norm")
_IN_A_SCRIPT = ("steps", "seed", "output_dir", "wandb", "peak_tflops")
Priced = tuple[Gap, Plan | BadInput]  # with the plan that is left without it


def as_comment(paragraphs: Sequence[str]) -> str:
    """Whatever a user's text holds, it stays on lines that begin with #."""
    lines = []
    for paragraph in redact(list(paragraphs)):
        text = "".join(each if each.isprintable() else " " for each in paragraph)
        indent = "  " * text.startswith("- ")
        lines += textwrap.wrap(
            text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ) or [""]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def on_gaps(asked: Plan, gaps: Sequence[Priced], keys: list[str], target: str) -> list[str]:
    """`keys` are those for `parallelize`."""
    where = f"{asked.world_size} x {asked.hardware['name']}"
    if not gaps:
        return [f"Planned for {where}: {_figures(asked)}."]
    said = ["", f"Not expressed here. Each cost is planned for {where}, and adds to those above it:"]
    before: Plan | BadInput = asked
    for gap, after in gaps:
        remedy = gap.remedy or f'distbench.parallelize(model, "{_with_recipe(gap.asked)}")'
        said.append(f"- {gap.asked}: {gap.instead}. Cost: {_cost(before, after)}. To have it: {remedy}.")
        before = after
    said.append(f"As asked: {_figures(asked)}.")
    said.append(f"As written here: {_figures(before) if isinstance(before, Plan) else 'there is no plan'}.")
    if target != "python":
        call = ", ".join(["model", *(f'"{key}"' for key in keys)])
        said.append(f"For all of it: distbench.parallelize({call}), as `--to python` shows.")
    return said


def _with_recipe(word: str) -> str:
    return f'recipe=tuned", "{word}' if word.startswith("tuned.") else word


def _rate(plan: Plan) -> float | None:
    return plan.global_batch_size / plan.step_ms if plan.global_batch_size and plan.step_ms else None


def _cost(before: Plan | BadInput, after: Plan | BadInput) -> str:
    if isinstance(before, BadInput) or isinstance(after, BadInput):
        return f"unknown, since {after if isinstance(after, BadInput) else before}"
    old, new = _rate(before), _rate(after)
    speed = f"{round(new / old - 1, 3) + 0:+.1%} speed" if old and new else "unknown speed"
    grown = after.peak_memory_bytes - before.peak_memory_bytes
    if not grown and old == new:
        return "none that a plan shows"
    return f"{speed}, {'-' if grown < 0 else '+'}{format_size(abs(grown))} a rank"


def _figures(plan: Plan) -> str:
    speed = f"{plan.tokens_per_s:,.0f} tokens/s, " if plan.tokens_per_s else ""
    room = "" if plan.verdict == "fits" else ", which is marginal" if plan.fits else ", which DOES NOT FIT"
    return f"{speed}{format_size(plan.peak_memory_bytes)} a rank{room}"


def on_the_rest(config: Config, plan: Plan, settings: Settings, target: str, nodes: int) -> list[str]:
    """The typed keys that are no settings of the target, and what the target does otherwise than a run."""
    parallel, said = config.parallel, [""]
    unused = {key: text for key, text in settings.items() if is_among(key, _OF_MEASURING)}
    if target == "python":
        unused = {key: text for key, text in unused.items() if not is_among(key, _IN_A_SCRIPT)}
        if own := {key: text for key, text in settings.items() if key in ("data", "packing")}:
            said.append(f"The batches are random, so put your own in place of {_words(own)}.")
    else:
        said += _on_the_script(config, plan, settings, target)
        if parallel.tensor > 1:
            said.append(
                'For parallel.tensor, load the model with from_pretrained(..., tp_plan="auto"). Its ranks '
                "then each hold all logits, which the plan leaves out."
            )
        if parallel.context > 1:
            said.append("accelerate's context ranks pass keys around, where the benchmark's trade heads.")
        if config.model.wrap == "size" and parallel.name in ("fsdp", "hsdp"):
            said.append("accelerate's size policy also wraps each parent of a unit, so it makes more units.")
        if config.device == "cpu" and parallel.traits.shards:
            said.append("On a CPU, accelerate and the Trainer run DDP when they are asked for FSDP.")
    if target == "accelerate" and config.compile.name != "none" and config.compile.scope == "block":
        said.append("compile.scope=block is accelerate's regional compilation, which compiles the ends too.")
    if target == "accelerate" and nodes > 1:
        said.append("Give `accelerate launch` --machine_rank, --main_process_ip and --main_process_port.")
    if target == "trainer" and not config.max_grad_norm:
        said.append("The benchmark did not clip. The Trainer's own default is max_grad_norm: 1.0.")
    if unused:
        said.append(f"Only for benchmarks, and left out: {_words(unused)}")
    return said if len(said) > 1 else []


def _on_the_script(config: Config, plan: Plan, settings: Settings, target: str) -> list[str]:
    values = {key: show(value) for key, value in flatten(plan.config).items()}
    own = {"model": config.model.name} | {
        key: text
        for key, text in settings.items()
        if is_among(key, _OF_THE_SCRIPT)
        and (not is_of_the_model(key) or not key.startswith("model.") or key == "model.freeze")
    }
    keys = ["seq_len", *(_OF_THE_STEP if target == "accelerate" else ())]
    own |= {
        key: values[key]
        for key in keys
        if values[key] != "null" and (key != "learning_rate" or key in settings)
    }
    said = [f"Your script sets the rest: {_words(own)}"]
    if target == "accelerate" and config.grad_accum > 1 and config.parallel.traits.communicates:
        each = config.parallel.sync_micro_steps
        said.append(
            f"parallel.sync_micro_steps={show(each)} is GradientAccumulationPlugin(sync_each_batch={each})."
        )
    if target == "accelerate" and config.parallel.find_unused_parameters:
        said.append("parallel.find_unused_parameters=true goes into DistributedDataParallelKwargs.")
    return said


def _words(settings: Settings) -> str:
    return shlex.join(redact(as_words(settings)))
