"""What is refused or changed before any weight exists."""

import importlib.util
from unittest import mock

import pytest
import torch
import transformers
from hub_models import SMALL, TEXT, hub
from ranks_pool import TINY, cpu_ranks, custom
from stateful_models import odd

from distbench.accuracy import check, reference
from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.runtime.ranks import choose_device
from distbench.workload.prepare import prepare

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.wrap=[LlamaDecoder]"], "Did you mean LlamaDecoderLayer?"),
        (["model.wrap=[LlamaDecoderLayer,T5Block]"], "LlamaAttention, LlamaDecoderLayer"),
        (["model.wrap=[ModuleList]"], "unknown class"),
        (["model.wrap=size", "model.wrap_min_parameters=9000000"], "matches nothing"),
        (["seq_len=2049"], "beyond the 2048 positions"),
        (["model=nanogpt", "seq_len=1025"], "beyond the 1024 positions"),
        (["model=roberta", "seq_len=513"], "beyond the 512 positions"),
        (["model=reformer", "seq_len=16"], "axial_pos_shape"),
        (["model=hf_Whisper", "seq_len=16"], "exactly 64 audio frames"),
        (["seq_len=1"], "no next token"),
        (["model.config.hiden_size=8"], "Did you mean hidden_size?"),
        (["model.config.num_attention_heads=7"], "not a multiple"),
        (["model=clip", "model.config.text_config.depth=1"], "CLIPTextConfig"),
        (["model=nanogpt", "model.config.layers=1"], "layers"),
        (["data=nowhere.txt"], "nowhere.txt does not exist"),
        ([f"data={__file__}", "batch_size=9999"], "too short"),
        (["compile=inducter"], "Did you mean inductor?"),
        (["compile=inductor", "compile.mode=reduce-overhead"], "need a CUDA device"),
        (["parallel.cpu_offload=true"], "needs a GPU"),
        (["parallel=none"], "2 unrelated models"),
        (["parallel=hsdp", "parallel.replicate=3"], "divisor of 2"),
        ([*custom("plain"), "model.build=nowhere.build"], "No module named 'nowhere'"),
        (custom("plan"), "Did you mean plain?"),
        ([*custom("plain"), "model.config.dept=1"], "Did you mean depth?"),
        ([*custom("without_blocks"), "checkpointing=full"], "needs blocks"),
    ],
)
def test_refused_before_any_weight_exists(overrides, message):
    with pytest.raises(BadInput) as refusal:
        prepare(load_config([*TINY, *overrides]), cpu_ranks(2))
    assert message in str(refusal.value)
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_device_choice(kind):
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device(kind)),
        mock.patch("torch.accelerator.device_count", return_value=2),
    ):
        assert choose_device("auto", 1, 2) == torch.device(kind, 1)
        assert choose_device("cpu", 2, 3) == CPU
        with pytest.raises(BadInput, match=f"3 processes for 2 {kind} device"):
            choose_device("auto", 0, 3)
    no_accelerator = mock.patch("torch.accelerator.current_accelerator", return_value=None)
    with no_accelerator, pytest.raises(BadInput, match="only cpu"):
        choose_device(kind, 0, 1)


@pytest.mark.parametrize(("dtype", "parallel"), [("complex64", "fsdp"), ("int8", "fsdp1")])
def test_a_weight_that_sharding_cannot_keep_is_refused_by_name(dtype, parallel):
    with pytest.raises(BadInput, match=rf"layers.0.odd is {dtype}, .*; use parallel=ddp"):
        prepare(load_config([*TINY, *odd(dtype, f"parallel={parallel}")]), cpu_ranks(2))


def test_a_weight_that_asks_for_another_dtype_is_listed():
    def changes(*overrides):
        return prepare(load_config([*TINY, *overrides]), cpu_ranks(2)).facts.changes

    assert changes(*odd("float64")) == [
        "layers.*.odd: float32 instead of float64; precision=fp32 applies to every weight"
    ]
    with mock.patch.object(transformers.MixtralForCausalLM, "_keep_in_fp32_modules_strict", ["gate.weight"]):
        assert changes("model=mixtral", "precision=bf16")[-1].startswith(
            "model.layers.*.mlp.gate.weight: bfloat16 instead of float32"
        )
        assert not any("gate" in change for change in changes("model=mixtral"))


def test_twins_lose_layers_then_rows_then_length_but_keep_the_architecture():
    workload = prepare(load_config([*TINY, "seq_len=1024", "model.min_seq_len=705"]), cpu_ranks(2))
    twins = check._twins(reference.Trial(workload, None, 0))
    sizes = [(twin.depth, twin.workload.config.batch_size, twin.workload.config.seq_len) for twin in twins]
    assert sizes == [(None, 2, 1024), (2, 2, 1024), (2, 1, 1024), (1, 1, 1024), (2, 1, 705), (1, 1, 705)]


@pytest.mark.parametrize("backend", ["aoti", "onnx"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=train", "no backward pass"),
        ("task=infer parallel=fsdp", "use parallel=none"),
        ("task=infer compile.scope=block", "whole model"),
        ("task=infer compile.cpp_wrapper=true", "needs compile=inductor"),
    ],
)
def test_export_refusals(backend, overrides, message):
    with pytest.raises(BadInput, match=message):
        load_config([f"compile={backend}", *overrides.split()])


@pytest.mark.skipif(importlib.util.find_spec("torch_xla") is not None, reason="torch-xla is installed")
def test_xla_says_how_to_install_it():
    with pytest.raises(BadInput, match=r"pip install torch==2\.9\.0 torch_xla"):
        prepare(load_config([*TINY, "task=infer", "compile=xla"]), cpu_ranks(1))


def test_missing_extra_gets_its_install_command():
    config = load_config([*TINY, "task=infer", "compile=onnx"])
    missing = mock.patch("importlib.util.find_spec", return_value=None)
    with missing, pytest.raises(BadInput, match="pip install onnx onnxruntime onnxscript"):
        prepare(config, cpu_ranks(1))


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        (None, (), "without config.json"),
        ("{", (), "cannot load"),
        ('{"model_type": "lama"}', (), "Did you mean llama?"),
        ('{"model_type": "dac"}', (), "no causal, masked or sequence-to-sequence dac"),
        ('{"model_type": "gpt2", "n_layer": 1}', ("model.pretrained=true",), "cannot load the weights"),
        ('{"model_type": "gpt2", "n_layer": 1}', (f"data={TEXT}",), "tokenizer"),
    ],
)
def test_bad_folder(tmp_path, stored, overrides, message):
    if stored:
        (tmp_path / "config.json").write_text(stored)
    with pytest.raises(BadInput) as refusal:
        prepare(load_config(hub(tmp_path, *overrides)), cpu_ranks(1))
    assert message in str(refusal.value)


def test_checkpoint_with_too_few_layers_is_not_called_pretrained(tmp_path):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)).save_pretrained(tmp_path)
    config = load_config(hub(tmp_path, "model.pretrained=true", "model.config.n_layer=3"))
    with pytest.raises(BadInput, match=r"no weights for transformer\.h\.2"):
        prepare(config, cpu_ranks(1))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=t5 model.config.decoder_start_token_id=null", "no token to start its decoder"),
        ("model=bert", "cannot generate"),
        ("model=toy", "cannot generate"),
        ("seq_len=2046", "2050 tokens, beyond the 2048 positions"),
        ("generate.eos_token_id=512", "beyond the vocabulary"),
        ("generate.num_return_sequences=2", "as many beams"),
        ("generate.do_sample=false generate.top_p=0.5", "need sampling"),
        ("generate.top_p=1.5", "less than or equal to 1"),
        ("task=infer", "needs task=generate"),
    ],
)
def test_refused_before_compiling(overrides, message):
    with pytest.raises(BadInput, match=message):
        prepare(
            load_config([*TINY, "task=generate", "generate.max_new_tokens=4", *overrides.split()]),
            cpu_ranks(1),
        )


def test_a_stored_config_meets_the_limit_on_layers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 10000000}')
    with pytest.raises(BadInput, match="num_hidden_layers=10000000 is beyond the limit of 1,024"):
        prepare(load_config(["model=hf", f"model.hub={tmp_path}", "device=cpu"]), cpu_ranks(1))
