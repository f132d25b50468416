"""model=hf: real weights, real text and architectures from outside the catalogue."""

import json

import pytest
import torch
import transformers
from hub_models import SMALL, TEXT, hub
from ranks_pool import cpu_ranks

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.workload.prepare import prepare

SMOL = "HuggingFaceTB/SmolLM2-135M"


def plain_loss(model, tokens):
    with torch.no_grad():
        return model.eval()(input_ids=tokens, labels=tokens).loss.item()


def test_pretrained_weights_on_real_text_give_the_loss_of_plain_transformers(pair):
    pretrained = hub(SMOL, "model.pretrained=true", f"data={TEXT}")
    result = pair.benchmark(*pretrained, "compile=none", "task=infer", "steps=1", "accuracy=false")
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL)(TEXT.read_text()).input_ids[:32]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert result.quality.first_loss == pytest.approx(
        plain_loss(model, torch.tensor(tokens).view(2, 16)), rel=1e-5
    )
    assert result.sharding.unit_classes == {"LlamaForCausalLM": 1, "LlamaDecoderLayer": 30}
    assert result.quality.token_accuracy > 0.1
    assert not any("whole model" in note for note in result.notes)


@pytest.mark.parametrize(
    ("model_type", "settings", "save"),
    [
        ("gpt2", {}, {"max_shard_size": "20KB"}),
        ("mixtral", {"num_key_value_heads": 1, "intermediate_size": 16, "num_local_experts": 2}, {}),
    ],
)
def test_local_checkpoint_trains_from_its_own_weights(pair, tmp_path, model_type, settings, save):
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **settings, initializer_range=0.5)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path, **save)
    overrides = hub(tmp_path, "model.pretrained=true", "compile=none")
    result = pair.benchmark(*overrides)
    batches = prepare(load_config(overrides), cpu_ranks(2)).batches
    tokens = torch.cat([batches.make(0, rank)["input_ids"] for rank in (0, 1)])
    assert result.status == "pass"
    assert result.quality.first_loss == pytest.approx(plain_loss(model, tokens), rel=1e-5)
    assert not any("whole model" in note for note in result.notes)


@pytest.mark.parametrize(
    ("model_type", "settings", "architecture", "units"),
    [
        ("opt", {"ffn_dim": 64, "layerdrop": 0.5}, "OPTForCausalLM", 3),
        ("openai-gpt", {}, "OpenAIGPTLMHeadModel", 3),  # declares no block classes
        ("electra", {"intermediate_size": 64}, "ElectraForMaskedLM", 3),
        ("xlm", {}, "XLMWithLMHeadModel", 5),  # has lists of attention, norm and FFN, and no block
        (
            "m2m_100",
            {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
            "M2M100ForConditionalGeneration",
            5,
        ),
    ],
)
def test_any_architecture(pair, tmp_path, model_type, settings, architecture, units):
    transformers.AutoConfig.for_model(model_type, **SMALL, **settings).save_pretrained(tmp_path)
    result = pair.benchmark(*hub(tmp_path, "compile=eager", "accuracy=only"))
    assert (result.status, result.model.architecture, result.sharding.units) == ("pass", architecture, units)


def test_hub_model_gets_the_units_that_the_catalogue_knows_it_needs(pair, tmp_path):
    transformers.ReformerConfig(**load_config(["model=reformer", "size=tiny"]).model.config).save_pretrained(
        tmp_path
    )
    result = pair.benchmark(*hub(tmp_path, "seq_len=32", "compile=none", "accuracy=only"))
    assert (result.status, result.sharding.unit_classes["ReformerAttention"]) == ("pass", 2)


REMOTE_CODE = """
import pathlib
from transformers import GPT2Config, GPT2LMHeadModel
pathlib.Path({ran!r}).touch()
class OwnConfig(GPT2Config):
    model_type = "own"
class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_on_request(single, tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(REMOTE_CODE.format(ran=str(ran)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    settings = {"model_type": "own", "auto_map": auto_map, "n_embd": 16, "n_head": 2, "n_layer": 2}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(BadInput, match="trust_remote_code=true"):
        prepare(load_config(hub(tmp_path)), cpu_ranks(1))
    assert not ran.exists()
    result = single.benchmark(*hub(tmp_path, "model.trust_remote_code=true", "compile=none", "accuracy=only"))
    assert (result.status, result.model.architecture, ran.exists()) == ("pass", "OwnModel", True)
