"""The key `attention` is refused with its cause, and planned without its kernel."""

from dataclasses import replace

import pytest
import torch
from hub_models import TEXT_MODEL
from planning import plan
from ranks_pool import cpu_ranks
from transformers import AutoConfig, AutoModelForCausalLM

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.transforms import attention
from distbench.transforms.transform import Site
from distbench.workload.prepare import prepare


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model=nanogpt attention=sdpa", "is for the models of transformers, and nanogpt is not one"),
        ("model=llama attention=spda", "unknown attention 'spda'.*sdpa"),
        ("model=llama attention=flex_attention", "has no backward pass on device=cpu"),
        ("model=llama attention=flash_attention_2", "needs a GPU"),
        ("model=gpt_oss_20b attention=sdpa", "is not offered by transformers for GptOssForCausalLM"),
        ("model=llama attention=sdpa model.config.attn_implementation=eager", "contradicts"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(BadInput, match=message):
        prepare(load_config(["size=tiny", *keys.split()]), cpu_ranks(1))


def test_a_missing_package_gets_its_command(monkeypatch):
    def without_the_kernel(_name):
        raise ImportError

    monkeypatch.setitem(attention._PACKAGES, "flash_attention_2", ("no_such_module", "pip install it"))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TEXT_MODEL))
    model.set_attn_implementation = without_the_kernel
    config = load_config(["attention=flash_attention_2", "precision=bf16", "device=cuda"])
    with pytest.raises(BadInput, match=r"needs the module no_such_module \(pip install it\)"):
        attention.choose(config, Site(model, []))
    with pytest.raises(BadInput, match="has no fp32"):
        attention.choose(replace(config, precision="fp32"), Site(model, []))


def test_a_model_without_attention_has_no_implementation():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba", **TEXT_MODEL))
    assert attention.implementation_of(model) is None


def test_a_plan_holds_eager_attentions_scores_and_none_for_a_kernel():
    keys = "model=llama size=tiny seq_len=2048 batch_size=1 attention="
    names = ("auto", "eager", "flash_attention_2")
    fused, eager, flash = (plan(keys + name).peak_memory_bytes for name in names)
    saved = 2 * 4 * 2048**2 * (4 + 2)  # layers, heads, pairs, and the softmax in fp32 and in bf16
    assert saved < eager - fused < 2 * saved
    assert flash == pytest.approx(fused, rel=0.01)
