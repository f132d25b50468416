"""`distbench plan` against real runs."""

import json

import pytest
from chat_files import CHATS
from hub_models import llama4
from planning import SHAPE, plan
from ranks_pool import RanksPool

from distbench import cli
from distbench.config.hardware import Hardware

CPU = Hardware("cpu", "1GiB", device="cpu", half_tflops=1, fp32_tflops=1, memory_gb_per_s=10, link_gb_per_s=1)
SAMPLE = [
    f"model=llama {SHAPE} checkpointing=selective grad_accum=4",
    f"model=t5 {SHAPE} checkpointing=full",
    f"model=llama {SHAPE} model.config.num_hidden_layers=3 checkpointing=alternate checkpoint_share=0.7",
    f"model=mixtral {SHAPE} optimizer=sgd",
    f"model=llama {SHAPE} lora.rank=8 precision=bf16 max_grad_norm=1 checkpointing=full",
    f"model=gpt2 {SHAPE} parallel.tensor=2 grad_accum=4",
    f"model=llama {SHAPE} parallel.context=2 checkpointing=full",
    f"model=mixtral {SHAPE} parallel.expert=2",
    "model=t5 size=tiny model.config.vocab_size=16000 parallel.tensor=2",  # the tied gradients are its peak
    "model=toy model.config.width=256 parallel=ddp",
    f"model=llama {SHAPE} parallel=fsdp1 parallel.reshard_after_forward=false",
    # Last, since their window stays mapped.
    f"model=nanogpt {SHAPE} recipe=tuned precision=bf16",
    f"model=bert {SHAPE} recipe=tuned",
    f"model=llama {SHAPE} recipe=tuned grad_accum=4 parallel.reshard_after_forward=false",
    "model=llama size=tiny model.config.hidden_size=256 model.config.num_hidden_layers=6 recipe=tuned",
]


@pytest.fixture(scope="module")
def fresh_pair():
    """What earlier tests leave in a rank would count as its memory."""
    with RanksPool(2) as pool:
        yield pool


@pytest.mark.parametrize("keys", SAMPLE)
def test_memory_and_communication_are_those_of_a_real_run(fresh_pair, keys):
    quick = ("size=full", "compile=none", "accuracy=false", "steps=1", "profile=true")
    real = fresh_pair.benchmark(*quick, *keys.split())
    planned = plan(f"{keys} compile=none", CPU, 2)
    assert planned.peak_memory_bytes == pytest.approx(real.eager.peak_memory_bytes, rel=0.02)
    assert (planned.axes, planned.axis_bytes) == (real.sharding.axes, real.sharding.axis_bytes)
    assert planned.collective_bytes == real.eager.profile.collective_bytes
    assert (planned.parameters, planned.levers) == (real.model.parameters, real.levers)
    assert planned_flops(planned) == pytest.approx(real.eager.flops_per_step, rel=0.01)


def planned_flops(planned):
    return planned.mfu * planned.step_ms / 1000 * planned.world_size * 1e12


def test_mfu_counts_only_the_chosen_experts_and_the_real_tokens(pair, tmp_path):
    chats = f"model=llama size=tiny seq_len=256 batch_size=16 data={CHATS}"
    for keys, tolerance in ((" ".join(llama4(tmp_path, 1)), 0.01), (chats, 0.1)):  # a step has other chats
        real = pair.benchmark("size=full", "compile=none", "accuracy=false", "steps=2", *keys.split())
        planned = plan(f"{keys} compile=none", CPU, 2)
        assert planned_flops(planned) == pytest.approx(real.eager.flops_per_step, rel=tolerance)


def test_a_plan_from_a_run_repeats_its_speed_in_a_narrow_range(pair, capsys):
    real = pair.benchmark("model=llama", "compile=none", "accuracy=false", "batch_size=4", "steps=2")
    assert cli.main(["plan", "--json", "--from", real.config["output_dir"]]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["world_size"], found["config"]["batch_size"], found["config"]["size"]) == (2, 4, "tiny")
    assert found["eager"]["step_ms"] == pytest.approx(real.eager.step_ms, rel=0.001)
    low, high = found["tokens_per_s_range"]
    assert high / low == pytest.approx(1.05**2, rel=0.01)
