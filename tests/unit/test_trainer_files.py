"""`--from` with the files of accelerate and of the Trainer."""

import dataclasses
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from paths import CHECKOUT

from distbench import cli
from distbench.commands import plan, run, tune
from distbench.config.command_line import as_words
from distbench.errors import BadInput
from distbench.trainers.files import read_trainer_file
from distbench.trainers.from_accelerate import read_accelerate

EXAMPLE = CHECKOUT / "examples" / "accelerate.yaml"
FSDP = {"distributed_type": "FSDP", "num_processes": 8, "mixed_precision": "bf16"}


def fsdp(**settings):
    return FSDP | {"fsdp_config": {f"fsdp_{key}": value for key, value in settings.items()}}


def mesh(**sizes):
    named = {f"parallelism_config_{key}_size": size for key, size in sizes.items()}
    return fsdp(version=2) | {"parallelism_config": named}


def written(folder, values, name="accelerate.yaml"):
    (folder / name).write_text(values if isinstance(values, str) else yaml.safe_dump(values))
    return str(folder / name)


ROOT = "model.wrap=root precision=bf16 compile=none"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (FSDP, f"parallel=fsdp1 {ROOT}"),
        (fsdp(sharding_strategy=2), f"parallel=fsdp1 parallel.reshard_after_forward=false {ROOT}"),
        (
            fsdp(sharding_strategy="shard_grad_op"),
            f"parallel=fsdp1 parallel.reshard_after_forward=false {ROOT}",
        ),
        (
            fsdp(reshard_after_forward="SHARD_GRAD_OP"),
            f"parallel=fsdp1 parallel.reshard_after_forward=false {ROOT}",
        ),
        (
            fsdp(sharding_strategy="FULL_SHARD", reshard_after_forward="SHARD_GRAD_OP"),
            f"parallel=fsdp1 {ROOT}",
        ),
        (fsdp(sharding_strategy="NO_SHARD"), "parallel=ddp precision=bf16 compile=none"),
        (fsdp(sharding_strategy=4), f"parallel=fsdp1 {ROOT}"),
        (
            fsdp(sharding_strategy=5) | {"num_machines": 2},
            f"parallel=hsdp parallel.reshard_after_forward=false {ROOT}",
        ),
        (
            fsdp(version="2", reshard_after_forward="False"),
            f"parallel=fsdp parallel.reshard_after_forward=false {ROOT}",
        ),
        (
            FSDP | {"fsdp_config": {"sharding_strategy": 1, "offload_params": True, "min_num_params": 2000}},
            f"parallel=fsdp1 parallel.cpu_offload=true {ROOT}",
        ),
        (
            fsdp(version=2, auto_wrap_policy="SIZE_BASED_WRAP"),
            "parallel=fsdp model.wrap=size model.wrap_min_parameters=100000000 precision=bf16 compile=none",
        ),
        (
            fsdp(version=2, auto_wrap_policy="TRANSFORMER_BASED_WRAP", transformer_layer_cls_to_wrap="A, B"),
            "parallel=fsdp model.wrap=[A,B] precision=bf16 compile=none",
        ),
        (
            mesh(dp_replicate=2, dp_shard=1, tp=2, cp=2),
            "parallel=hsdp model.wrap=root parallel.replicate=2 parallel.tensor=2 parallel.context=2 "
            "precision=bf16 compile=none",
        ),
        (FSDP | {"distributed_type": "MULTI_GPU"}, "parallel=ddp precision=amp compile=none"),
        (
            {"distributed_type": "MULTI_CPU", "fp16": True, "dynamo_backend": "AOT_EAGER"},
            "device=cpu parallel=ddp precision=fp16 compile=aot_eager compile.scope=model",
        ),
        (
            yaml.safe_load(
                "{distributed_type: NO, mixed_precision: no, dynamo_config: {dynamo_backend: INDUCTOR, "
                "dynamo_mode: max-autotune, dynamo_use_regional_compilation: true, dynamo_use_dynamic: true}}"
            ),
            "parallel=none precision=fp32 compile=inductor compile.scope=block compile.mode=max-autotune "
            "compile.dynamic=true",
        ),
    ],
)
def test_old_and_new_spellings_give_the_keys(values, words):
    assert " ".join(as_words(read_accelerate(values).settings)) == words


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}, "does not run DeepSpeed"),
        ({"distributed_type": "MEGATRON_LM"}, "distributed_type is MEGATRON_LM"),
        (FSDP | {"compute_environment": "AMAZON_SAGEMAKER"}, "unknown compute_environment"),
        (FSDP | {"num_procesess": 4}, "'num_procesess'. Did you mean num_processes?"),
        (FSDP | {"num_processes": "eight"}, "num_processes is 'eight', and must be a whole number"),
        (FSDP | {"num_machines": 3}, "num_machines=3 cannot share out"),
        (FSDP | {"fsdp_config": [1]}, "fsdp_config must hold keys and values"),
        (FSDP | {"dynamo_config": {"dynamo_backend": "TENSORRT"}}, "unknown dynamo_backend 'TENSORRT'"),
        (FSDP | {"mixed_precision": "fp8", "fp8_config": {"backend": "TE"}}, "the fp8 backend is TE"),
        (fsdp(offlaod_params=True), "Did you mean fsdp_offload_params?"),
        (fsdp(ignored_modules="vision.*"), "fsdp_ignored_modules cannot be used"),
        (fsdp(activation_checkpointing_offload=True), "fsdp_activation_checkpointing_offload cannot be used"),
        (fsdp(version=2, reshard_after_forward="FULL_SHARD"), "must be true or false"),
        (
            fsdp(auto_wrap_policy="TRANSFORMER_BASED_WRAP", transformer_layer_cls_to_wrap="${oc.env:HOME}"),
            "name of a class",
        ),
        (mesh(dp_shard=2, tp=2), "multiply to 4, and num_processes is 8"),
        (mesh(dp_shard=4, sp=2), "parallelism_config_sp_size is DeepSpeed's"),
        ({"zero_optimization": {"stage": 3}}, "it is DeepSpeed's own config"),
        ({"per_device_train_batch_size": 1, "use_liger_kernel": True}, "use_liger_kernel"),
        ({"per_device_train_batch_size": 1, "deepspeed": "ds.json"}, "does not run DeepSpeed"),
        ({"batch_size": 4}, "has no distributed_type"),
        ("", "has no distributed_type"),
        ("distributed_type: FSDP\n\tdebug: false", "line 2"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(tmp_path, values, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        plan.parse(["--from", written(tmp_path, values)])


def test_json_and_files_without_a_suffix_are_told_from_results(tmp_path):
    for name in ("default_config.json", "config"):
        assert run.parse(["--from", written(tmp_path, json.dumps(FSDP), name)]).points[0].nproc == 8
    with pytest.raises(BadInput, match="DeepSpeed's own config"):
        run.parse(["--from", written(tmp_path, json.dumps({"zero_optimization": {}}), "ds_config.json")])


def test_every_setting_of_the_installed_accelerate_is_mapped_idle_or_refused():
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser

    defaults = vars(launch_command_parser().parse_args(["train.py"]))
    values = {each.name: None for each in dataclasses.fields(ClusterConfig)} | FSDP
    for section in ("fsdp", "dynamo", "parallelism_config"):
        own = {key: value for key, value in defaults.items() if key.startswith(f"{section}_")}
        values[f"{section.removesuffix('_config')}_config"] = own
    values["fsdp_config"]["fsdp_version"] = 2
    reading = read_accelerate(values)
    assert " ".join(as_words(reading.settings)) == f"parallel=fsdp {ROOT}"
    assert {"fsdp_use_orig_params", "dynamo_use_fullgraph", "parallelism_config_cp_backend"} <= set(
        reading.idle
    )


_NAMES = st.sampled_from(
    ["num_processes", "num_machines", "mixed_precision", "use_cpu", "fp16", "dynamo_backend"]
)
_IN_FSDP = st.sampled_from(
    [
        "version",
        "sharding_strategy",
        "reshard_after_forward",
        "auto_wrap_policy",
        "min_num_params",
        "transformer_layer_cls_to_wrap",
    ]
)
_ANY = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.floats()
    | st.text(max_size=3)
    | st.just("SIZE_BASED_WRAP"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.dictionaries(_NAMES, _ANY, max_size=2), st.dictionaries(_IN_FSDP, _ANY, max_size=2))
def test_any_value_is_read_or_refused(top, inner):
    try:
        assert "parallel" in read_accelerate(fsdp(**inner) | top).settings
    except BadInput as error:
        assert len(str(error)) < 400


def test_it_says_what_became_of_every_setting(capsys, tmp_path):
    [point] = run.parse(["--from", str(EXAMPLE), "model=t5", "size=tiny"]).points
    assert (point.nproc, point.config.checkpointing, point.config.model.wrap) == (2, "full", "auto")
    told = capsys.readouterr().err
    assert "parallel=fsdp checkpointing=full model.wrap=auto precision=fp32 compile=none on 2 rank(s)" in told
    assert "no effect here: fsdp_cpu_ram_efficient_loading, fsdp_state_dict_type, debug" in told
    windows = tmp_path / "windows.yml"
    windows.write_bytes(EXAMPLE.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert read_trainer_file(windows) == read_trainer_file(EXAMPLE)


def test_typed_keys_win(tmp_path):
    values = fsdp(
        version=2, reshard_after_forward=False, auto_wrap_policy="SIZE_BASED_WRAP", offload_params=True
    )
    path = written(
        tmp_path, values | {"num_machines": 2, "mixed_precision": "fp8", "fp8_config": {"backend": "TE"}}
    )

    def request(*keys):
        return plan.parse(["--from", path, "precision=bf16", "hardware=h100", *keys])[0][0].request

    own = request()
    assert (own.world_size, own.hardware["gpus_per_node"], own.config.precision) == (8, 4, "bf16")
    assert (request("world_size=16").world_size, request("model.wrap=auto").config.model.wrap) == (16, "auto")
    assert request("parallel=ddp").config.parallel == type(own.config.parallel)("ddp")
    with pytest.raises(BadInput, match="is for 2 nodes; add nproc=N"):
        run.parse(["--from", path, "precision=bf16"])


def test_tune_searches_fsdp_beside_the_files_ddp_and_keeps_the_file_as_it_is(tmp_path):
    path = written(tmp_path, FSDP | {"distributed_type": "MULTI_GPU"})
    keys = (
        "hardware=h100",
        "batch_size=2,8",
        "recipe=tuned",
        "compile=none,inductor",
        "global_batch_size=64",
    )
    question, _ = tune.parse(["--from", path, *keys])
    own, searched = question.own.config, question.request.config
    assert (own.parallel.name, own.precision, own.recipe, own.compile.name) == ("ddp", "amp", "stock", "none")
    assert (own.batch_size, own.grad_accum) == (2, 4)
    assert (searched.parallel.name, searched.precision) == ("fsdp", "bf16")
    assert question.own_strategy == {"parallel": "ddp", "precision": "amp"}


def planned_advice(capsys, *keys):
    pinned = (
        "parallel.tensor=1",
        "parallel.context=1",
        "parallel.reshard_after_forward=true",
        "model.wrap=auto",
    )
    start = ["tune", "--from", str(EXAMPLE), "hardware=a100", "model.config.num_hidden_layers=2", "--json"]
    assert cli.main([*start, "batch_size=32", "seq_len=512", "checkpointing=none,full", *pinned, *keys]) == 0
    advice = json.loads(capsys.readouterr().out)
    [own] = (row for row in advice["ranking"] if row["own"])
    return advice, own


def test_tune_shows_the_users_row_and_what_the_winner_changes(capsys):
    advice, own = planned_advice(capsys)
    assert (own["settings"]["checkpointing"], own["settings"]["recipe"]) == ("full", "stock")
    assert advice["changes"] == {"recipe": "tuned", "checkpointing": "none"}
    assert advice["gain"] == advice["ranking"][0]["tokens_per_s"] / own["tokens_per_s"] > 1
    assert f"{advice['gain']:.2f} times as fast as what you run today" in advice["notes"][-1]
    assert (
        advice["export"].startswith("distbench export hardware=a100") and "world_size=2" in advice["export"]
    )


def test_tune_says_so_if_the_users_settings_do_not_fit(capsys):
    advice, own = planned_advice(capsys, "memory_limit=3GiB")
    assert (own["verdict"], own["tokens_per_s"], advice["gain"]) == ("does not fit", None, None)
