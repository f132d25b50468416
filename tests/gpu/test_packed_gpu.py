"""Packed attention on a CUDA device. Run with: pytest -m gpu"""

import pytest
import torch
from chat_files import CHATS
from ranks_pool import RanksPool

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize(
    ("keys", "kernels"),
    [
        ("model=llama", ["packed varlen"]),
        ("model=gemma3_27b checkpointing=selective", ["packed varlen"]),
        ("model=llama precision=fp32", ["packed math"]),
        ("model=llama attention=flex_attention", []),
    ],
)
def test_packed_examples_pass(keys, kernels):
    with RanksPool(1, "cuda") as gpu:
        result = gpu.benchmark(
            f"data={CHATS}", "seq_len=512", "packing=pack", "compile=inductor", *keys.split()
        )
    assert (result.status, result.attention_kernels) == ("pass", kernels)
    assert result.eager.flops_per_step == result.compiled.flops_per_step > 0
