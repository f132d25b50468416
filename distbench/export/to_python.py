"""A config as a short training script around `parallelize` and `record`."""

import math
from dataclasses import asdict
from typing import Any

from distbench.common.secrets import redact
from distbench.config.command_line import Settings, as_words
from distbench.config.compose import choices
from distbench.config.keys import is_among, short_key
from distbench.config.live_keys import LOOP_LEVERS, is_of_the_model
from distbench.config.overrides import as_text
from distbench.config.schema import Config
from distbench.results.outline import Outline
from distbench.results.setups import TENSOR_PLAN

_STEPS = 10
_WIDTH = 100
_LOSS_OF = (
    "def loss_of(output):",
    '    return output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)',
    "",
    "",
)


def model_keys(config: Config, levers: list[str], defaults: Config) -> list[str]:
    """The words with which `parallelize` does to a model what this config does."""
    own, usual = (_leaves(asdict(each)) for each in (config, defaults))
    always = ("parallel.name", "compile.name", "precision")
    chosen = {key: value for key, value in own.items() if key in always or value != usual[key]}
    if "labelled_only" in levers:  # only the data shows that it pays
        chosen["tuned.labelled_only"] = True
    if not set(levers) - set(LOOP_LEVERS):
        chosen = {key: value for key, value in chosen.items() if not is_among(key, ("recipe", "tuned"))}
    if config.parallel.tensor == 1:
        chosen.pop(TENSOR_PLAN, None)
    return [f"{short_key(key)}={as_text(value)}" for key, value in chosen.items() if is_of_the_model(key)]


def _leaves(values: dict[str, Any]) -> dict[str, Any]:
    groups = {group: keys for group, keys in values.items() if isinstance(keys, dict)}
    nested = {f"{group}.{key}": value for group, keys in groups.items() for key, value in keys.items()}
    return nested | {key: value for key, value in values.items() if key not in groups}


def script(
    config: Config, levers: list[str], keys: list[str], outline: Outline, typed: Settings, comment: str
) -> str:
    imports = ["import importlib"] * bool(config.model.build or config.model.batch) + ["import os"]
    imports += [
        "",
        "import torch",
        *["import transformers"] * (not config.model.build),
        "",
        "import distbench",
    ]
    place = 'torch.device("cpu" if RANK == 0 else "meta")'
    build = [f"with {place}:  # the other ranks get their weights from rank 0", "    model = build_model()"]
    steps = config.steps + 2 if "steps" in typed else _STEPS
    lines = [
        '"""Trains for a few steps with the exported settings, and records the speed."""',
        "",
        comment,
        *imports,
        "",
        f'RANK, STEPS = int(os.environ.get("RANK", 0)), {steps}',
        "",
        "",
        "def build_model():",
        *_indented(_build(config, outline)),
        "",
        "",
        "def make_batch(generator):",
        '    """Put your own data here."""',
        *_indented(_batch(config, outline)),
        "",
        "",
        *(_LOSS_OF if config.model.build else ()),
        f"torch.manual_seed({config.seed})",
        *(build if outline.builds_on_meta else ["model = build_model()"]),
        *_call("model = distbench.parallelize", ["model", *map(repr, keys)]),
        "model.train()",
        *_optimizer(config, levers),
        "dp_rank, dp_size = distbench.data_rank(model)",
        "generator = torch.Generator().manual_seed(dp_rank)",
        "",
        *_call("with distbench.record", ["model", *_record_arguments(config, typed)], " as recorder:"),
        "    for step in range(STEPS):",
        *_indented(_step(config, levers), 2),
        "        if RANK == 0:",
        '            print(f"step {step}: loss {loss.item():.4f}")',
        "torch.distributed.destroy_process_group()",
    ]
    return "\n".join(lines) + "\n"


def _indented(lines: list[str], levels: int = 1) -> list[str]:
    return [f"{'    ' * levels}{line}" for line in lines]


def _call(start: str, arguments: list[str], end: str = "") -> list[str]:
    line = f"{start}({', '.join(arguments)}){end}"
    return (
        [line] if len(line) <= _WIDTH else [f"{start}(", *(f"    {each}," for each in arguments), f"){end}"]
    )


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _settings(values: dict[str, Any]) -> list[str]:
    entries = redact({"config": values})["config"].items()
    return ["settings = {", *(f"    {key!r}: {_literal(value)}," for key, value in entries), "}"]


def _function(path: str) -> str:
    module, _, name = path.replace(":", ".").rpartition(".")
    return f"getattr(importlib.import_module({module!r}), {name!r})"


def _build(config: Config, outline: Outline) -> list[str]:
    model = config.model
    if model.build:
        return [*_settings(model.config), f"return {_function(model.build)}(**settings)"]
    maker, trust = f"transformers.{outline.model_class}", ["trust_remote_code=True"] * model.trust_remote_code
    source = [repr(model.hub), *([f"revision={model.revision!r}"] if model.revision else []), *trust]
    if outline.config_class:
        lines = [*_settings(outline.config), f"config = transformers.{outline.config_class}(**settings)"]
    else:
        lines = [*_settings(outline.config)] if outline.config else []
        arguments = [*source, *["**settings"] * bool(lines)]
        lines += _call("config = transformers.AutoConfig.from_pretrained", arguments)
    if model.pretrained:
        lines += ["if RANK == 0:"] * outline.builds_on_meta
        loading = _call(f"return {maker}.from_pretrained", [*source, "config=config"])
        if not outline.builds_on_meta:
            return [*lines, *loading]
        lines += _indented(loading)
    if outline.model_class.startswith("Auto"):
        return [*lines, f"return {maker}.from_config({', '.join(['config', *trust])})"]
    return [*lines, f"return {maker}(config)"]


def _batch(config: Config, outline: Outline) -> list[str]:
    if config.model.batch:
        return [f"return {_function(config.model.batch)}({config.rows}, {config.seq_len}, generator)"]
    if outline.vocabulary:
        tokens = (
            f"torch.randint({outline.vocabulary}, ({config.rows}, {config.seq_len}), generator=generator)"
        )
        remark = ["# Unlike the benchmark's, these rows have no images."] * outline.leaves_out_images
        return [*remark, f"tokens = {tokens}", 'return {"input_ids": tokens, "labels": tokens}']
    entries = [f"{key!r}: {value!r}," for key, value in outline.constants.items()]
    for key, (shape, end) in outline.tensors.items():
        start = "torch.randn(" if end is None else f"torch.randint({end}, "
        entries.append(f"{key!r}: {start}{shape}, generator=generator),")
    return ["return {", *_indented(entries), "}"]


def _optimizer(config: Config, levers: list[str]) -> list[str]:
    kind = "AdamW" if config.optimizer == "adamw" else "SGD"
    options = [f"lr={config.learning_rate!r}", *["fused=True"] * ("fused_optimizer" in levers)]
    lines = ["weights = [weight for weight in model.parameters() if weight.requires_grad]"]
    if config.parallel.expert > 1:
        lines += [
            "meshes = dict.fromkeys(weight.device_mesh for weight in weights)  # one kernel takes one mesh",
            'weights = [{"params": [w for w in weights if w.device_mesh == mesh]} for mesh in meshes]',
        ]
    lines.append(f"optimizer = torch.optim.{kind}({', '.join(['weights', *options])})")
    if config.precision == "fp16":
        sharded = "torch.distributed.fsdp.sharded_grad_scaler.ShardedGradScaler"
        scaler = sharded if config.parallel.name == "fsdp1" else "torch.amp.GradScaler"
        lines.append(f'scaler = {scaler}("cuda" if torch.cuda.is_available() else "cpu")')
    return lines


def _step(config: Config, levers: list[str]) -> list[str]:
    loss = "loss_of(model(**batch))" if config.model.build else "model(**batch).loss"
    scaled = "scaler.scale({})" if config.precision == "fp16" else "{}"
    if (count := config.grad_accum) == 1:
        start = ["batch = make_batch(generator)", "with recorder.step(batch):"]
        body = [f"loss = {loss}", f"{scaled.format('loss')}.backward()"]
    else:
        start = [f"batches = [make_batch(generator) for _ in range({count})]", "with recorder.step(batches):"]
        body = [f"loss = {loss}", f"{scaled.format(f'(loss / {count})')}.backward()"]
        last = "batch is batches[-1]"
        if "keep_gathered" in levers:
            body.insert(0, f"model.set_reshard_after_backward({last})")
        if not config.parallel.sync_micro_steps and config.parallel.traits.takes_degrees:
            body.insert(0, f"model.set_requires_gradient_sync({last})")
        elif not config.parallel.sync_micro_steps:
            body = [f"with torch.enable_grad() if {last} else model.no_sync():", *_indented(body)]
        body = ["for batch in batches:", *_indented(body)]
    if "optimizer_in_backward" in levers:
        body = ["with distbench.optimizer_in_backward(model, optimizer):", *_indented(body)]
        return [*start, *_indented(body)]
    if config.max_grad_norm:
        body += ["scaler.unscale_(optimizer)"] * (config.precision == "fp16")
        body.append(f"distbench.clip_grad_norm(model, {config.max_grad_norm!r})")
    body += (
        ["scaler.step(optimizer)", "scaler.update()"] if config.precision == "fp16" else ["optimizer.step()"]
    )
    return [*start, *_indented([*body, "optimizer.zero_grad()"])]


def _record_arguments(config: Config, typed: Settings) -> list[str]:
    """They name the model as its benchmark does, so that `compare` pairs the two."""
    labels = {key: text for key, text in typed.items() if is_among(key, ("wandb", "peak_tflops"))}
    if not config.model.hub or config.model.name != "hf":
        built_in = config.model.name in choices("model") and not (
            config.model.hub or config.model.name == "custom"
        )
        named = {"model": config.model.name, "size": config.size} if built_in else {}
        labels = (named or {"model.name": as_text(config.model.name)}) | labels
    folder = [f"output_dir={config.output_dir!r}"] if config.output_dir else []
    return [*map(repr, redact(as_words(labels))), *folder]
