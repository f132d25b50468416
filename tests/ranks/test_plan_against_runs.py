"""`distbench plan` against real runs."""

import pytest
from planning import SHAPE, plan
from ranks_pool import RanksPool

from distbench.config.hardware import Hardware

CPU = Hardware("cpu", "1GiB", device="cpu")
SAMPLE = [
    f"model=llama {SHAPE} checkpointing=selective grad_accum=4",
    f"model=t5 {SHAPE} checkpointing=full",
    f"model=mixtral {SHAPE} optimizer=sgd",
    f"model=llama {SHAPE} lora.rank=8 precision=bf16 max_grad_norm=1 checkpointing=full",
    f"model=gpt2 {SHAPE} parallel.tensor=2 grad_accum=4",
    f"model=llama {SHAPE} parallel.context=2 checkpointing=full",
    f"model=mixtral {SHAPE} parallel.expert=2",
    "model=t5 size=tiny model.config.vocab_size=16000 parallel.tensor=2",  # the tied gradients are its peak
    "model=toy model.config.width=256 parallel=ddp",
    f"model=nanogpt {SHAPE} recipe=tuned precision=bf16",  # last, since its window stays mapped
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
