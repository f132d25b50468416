"""`distbench export`: the installed libraries load what it writes, and `--from` reads it back."""

import ast
import os
import shlex
from dataclasses import asdict
from unittest import mock

import pytest
import yaml

from distbench import cli
from distbench.commands import plan
from distbench.config.keys import is_among
from distbench.config.schema import known_keys
from distbench.results.setups import flatten

MODEL = ["model=llama", "size=tiny", "hardware=h100"]
SHARDED = "parallel.reshard_after_forward=false parallel.cpu_offload=true checkpointing=full"
BOTH = [
    f"world_size=8 {SHARDED} compile=none",
    "world_size=8 parallel=fsdp1 parallel.reshard_after_forward=false model.wrap=auto compile=none",
    "world_size=8 model.wrap=size model.wrap_min_parameters=5000 compile.scope=model",
    "world_size=8 precision=fp16 compile.scope=model compile.mode=max-autotune",
    "world_size=8 model.wrap=root precision=fp32 compile=aot_eager compile.scope=model",
    "world_size=8 parallel=ddp precision=amp compile=none",
]


@pytest.fixture
def export(capsys, tmp_path):
    def run(keys, target, start=MODEL):
        assert cli.main(["export", *start, *shlex.split(keys), "--to", target]) == 0
        path = tmp_path / ("train.py" if target == "python" else f"{target}.yaml")
        path.write_text(capsys.readouterr().out, encoding="utf-8")
        return path

    return run


def comment_of(path):
    return " ".join(line[1:].strip() for line in path.read_text().splitlines() if line.startswith("#"))


def asked(*arguments):
    request = plan.parse([*MODEL, *arguments])[0][0].request
    values = flatten(asdict(request.config))
    return values | {"precision": values["precision"].replace("auto", "bf16"), "ranks": request.world_size}


@pytest.mark.parametrize(
    "keys",
    [
        *BOTH,
        "world_size=32 parallel=hsdp parallel.replicate=2 parallel.tensor=2 parallel.context=2",
        "world_size=8 precision=fp8 compile.dynamic=true",
        "world_size=1 parallel=none precision=fp32",
    ],
)
def test_accelerates_file_reads_back_as_the_same_settings(export, keys):
    assert asked("--from", str(export(keys, "accelerate"))) == asked(*keys.split())


@pytest.mark.parametrize(
    "keys",
    [
        *BOTH,
        "world_size=8 compile=none batch_size=3 grad_accum=2 max_grad_norm=0.5 learning_rate=1e-5",
        "world_size=8 compile=none grad_accum=2 parallel.sync_micro_steps=false optimizer=sgd",
        "world_size=8 compile=none model.wrap=root checkpointing=full",
        "world_size=8 compile=none recipe=tuned tuned.others=false tuned.fused_optimizer=true",
    ],
)
def test_the_trainers_file_reads_back_as_the_same_settings(export, keys):
    assert asked("--from", str(export(keys, "trainer")), "world_size=8") == asked(*keys.split())


def launched_with(path):
    """The environment that `accelerate launch` gives a rank."""
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    arguments = launch_command_parser().parse_args(
        ["--config_file", str(path), "--machine_rank=1", "train.py"]
    )
    with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        return mock.patch.dict(os.environ, prepare_multi_gpu_env(_validate_launch_command(arguments)[0]))


def test_the_installed_accelerate_makes_its_plugins_of_the_file(export):
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.utils import TorchDynamoPlugin

    with launched_with(export(f"world_size=32 parallel=hsdp parallel.tensor=2 {SHARDED}", "accelerate")):
        plugin, mesh, dynamo = FullyShardedDataParallelPlugin(), ParallelismConfig(), TorchDynamoPlugin()
        assert os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert (plugin.fsdp_version, plugin.reshard_after_forward, plugin.activation_checkpointing) == (
        2,
        False,
        True,
    )
    assert type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    assert plugin.transformer_cls_names_to_wrap == ["LlamaDecoderLayer"]
    assert (mesh.dp_replicate_size, mesh.dp_shard_size, mesh.tp_size) == (4, 4, 2)
    assert (dynamo.backend, dynamo.use_regional_compilation) == ("INDUCTOR", True)
    with launched_with(export(BOTH[1], "accelerate")):
        plugin = FullyShardedDataParallelPlugin(sync_module_states=False, cpu_ram_efficient_loading=False)
    assert (plugin.fsdp_version, plugin.sharding_strategy.name) == (1, "SHARD_GRAD_OP")


def test_the_installed_training_arguments_take_the_file(export, tmp_path):
    from accelerate import FullyShardedDataParallelPlugin
    from accelerate.state import PartialState
    from transformers import TrainingArguments

    values = yaml.safe_load(
        export(f"world_size=8 {SHARDED} grad_accum=4 recipe=tuned", "trainer").read_text()
    )
    with mock.patch.dict(os.environ):
        arguments = TrainingArguments(tmp_path, **values | {"use_cpu": True})
        plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    PartialState._reset_state()
    assert (plugin.fsdp_version, plugin.reshard_after_forward, plugin.activation_checkpointing) == (
        2,
        False,
        True,
    )
    assert (arguments.bf16, arguments.optim, arguments.torch_compile_backend) == (
        True,
        "adamw_torch_fused",
        "inductor",
    )
    assert (arguments.gradient_accumulation_steps, arguments.max_grad_norm) == (4, 0)
    assert arguments.accelerator_config.gradient_accumulation_kwargs == {"sync_each_batch": True}


def test_what_a_target_lacks_is_named_with_its_cost_and_its_remedy(export, plan_json):
    keys = "world_size=8 batch_size=64 seq_len=512 checkpointing=selective checkpoint_share=0.5 recipe=tuned"
    wanted, path = plan_json(*MODEL, *keys.split()), export(f"{keys} steps=3", "trainer")
    said = comment_of(path)
    lacking = [f"tuned.{lever}=true" for lever in wanted["levers"] if lever != "fused_optimizer"]
    for word in (*lacking, "checkpointing=selective", "checkpoint_share=0.5", "compile.scope=block"):
        item = said.partition(f"- {word}:")[2].partition(" - ")[0]
        assert "Cost: " in item and "distbench." in item, word
    got = plan_json(*MODEL, "seq_len=512", "world_size=8", "--from", str(path))
    assert f"As asked: {wanted['tokens_per_s']:,.0f} tokens/s" in said
    assert f"As written here: {got['tokens_per_s']:,.0f} tokens/s" in said
    assert "left out: steps=3" in said and "model=llama size=tiny seq_len=512" in said


@pytest.mark.parametrize(
    ("keys", "target", "named"),
    [
        (
            "model=mixtral world_size=4 parallel.expert=2 routing=balanced",
            "accelerate",
            "parallel.expert=2 routing=",
        ),
        (
            "world_size=8 parallel=ddp checkpointing=full lora.rank=4",
            "accelerate",
            "precision=bf16: lora.rank=4 gradient_checkpointing_enable",
        ),
        ("world_size=2 parallel.tensor=2", "accelerate", "parallel.tensor=2:"),
        (
            "world_size=8 parallel=hsdp parallel.context=2 precision=amp",
            "trainer",
            "parallel=hsdp: parallel.context=2: precision=amp:",
        ),
        ("world_size=2 parallel=ddp", "python", "precision=bf16:"),
    ],
)
def test_no_other_setting_is_dropped_silently(export, keys, target, named):
    said = comment_of(export(keys, target))
    assert [word for word in named.split() if word not in said] == []


def test_every_key_is_exported_or_spoken_of():
    """A new key must find its place in export/, and in config/live_keys.py."""
    from distbench.export.remarks import _OF_MEASURING, _OF_THE_SCRIPT, _OF_THE_STEP

    written = (
        "parallel",
        "compile",
        "precision",
        "device",
        "recipe",
        "tuned",
        "checkpointing",
        "checkpoint_share",
    )
    placed = (*_OF_MEASURING, *_OF_THE_SCRIPT, *_OF_THE_STEP, *written, "task", "generate")
    assert [key for key in known_keys() if not is_among(key, placed)] == []


def test_users_text_stays_text(export, tmp_path):
    text = 'a\'b"c\\\nuse_cpu: true """\nimport os; os.abort() # é\u2028x: 1'
    keys = f"world_size=2 compile=none {shlex.join([f'output_dir={text}', f'wandb.name={text}'])}"
    for target in ("accelerate", "trainer"):
        assert yaml.safe_load(export(keys, target).read_text()) == yaml.safe_load(
            export("world_size=2 compile=none", target).read_text()
        )
    tree = ast.parse(export(keys, "python").read_text())
    assert {text, f"wandb.name={text}"} <= {
        node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }
    assert "abort" not in {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def test_what_only_a_gpu_can_do_is_exported_from_a_machine_without_one(export):
    path = export("world_size=16 parallel.cpu_offload=true", "accelerate", MODEL[:2])
    values = yaml.safe_load(path.read_text())
    assert (values["num_machines"], values["fsdp_config"]["fsdp_offload_params"], values["use_cpu"]) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("world_size=2", "--to"),
        ("--to trainer", "needs world_size=N"),
        ("world_size=2 task=infer --to python", "for a training job"),
        ("world_size=2 batch_size=1,2 --to python", "is a sweep"),
        ("world_size=2 model.wrap=[Nothing] --to accelerate", "unknown class"),
    ],
)
def test_a_refusal_prints_nothing_on_standard_output(capsys, arguments, said):
    assert cli.main(["export", *MODEL, *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and said in printed.err
