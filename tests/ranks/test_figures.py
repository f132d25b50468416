"""Each figure against a second way of getting it."""

from statistics import median
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ranks_pool import TINY, custom, run_benchmark
from torch._subclasses import FakeTensorMode

from distbench.config.compose import load_config
from distbench.measure.counting import OpCounter
from distbench.measure.flops import datasheet_flops
from distbench.measure.memory import allocations
from distbench.measure.profile import covered
from distbench.models.blueprint import find_blueprint

PARAMETERS = 158_016  # of the tiny Llama


def llama_flops(tokens, length, active_ffn=176, router=0):
    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * active_ffn + router
    return tokens * (6 * (2 * layer + 64 * 512) + 12 * 2 * 64 * length)


@pytest.fixture(scope="module")
def llama(pair):
    return pair.benchmark("model=llama", "compile=inductor", "steps=4")


def test_throughput_follows_from_the_samples(llama):
    for arm in (llama.eager, llama.compiled):
        assert arm.samples_ms == [max(pair) for pair in zip(*(r.samples_ms for r in arm.ranks), strict=True)]
        assert len(arm.samples_ms) == 4
        assert arm.step_ms == median(arm.samples_ms)
        assert arm.tokens_per_step == 2 * 2 * 32
        assert arm.tokens_per_s == pytest.approx(128_000 / arm.step_ms)
        assert arm.flops_per_step == pytest.approx(llama_flops(128, 32), rel=1e-4)
        assert arm.mfu == pytest.approx(arm.flops_per_step / arm.step_ms * 1000 / llama.peak.flops_per_s)
    assert llama.peak.source == "measured"
    assert llama.speedup == llama.eager.step_ms / llama.compiled.step_ms
    assert llama.speedup_ci[0] < llama.speedup < llama.speedup_ci[1]


def test_labels_are_observed(llama):
    assert (llama.status, llama.model.parameters, llama.config["precision"]) == ("pass", PARAMETERS, "fp32")
    assert llama.sharding.unit_classes == {"LlamaForCausalLM": 1, "LlamaDecoderLayer": 2}
    assert (llama.sharding.units, llama.sharding.local_parameters) == (3, PARAMETERS // 2)
    assert llama.sharding_ratio == 2.0
    assert (llama.compile.graphs, llama.compile.graph_breaks, llama.compile.recompiles) == (1, 0, 0)
    assert (llama.eager.compiled_calls, llama.compiled.compiled_calls) == (0, 4 * 2)
    assert llama.quality.last_loss < llama.quality.first_loss


def test_memory_holds_the_optimizer_state(llama):
    shard = 4 * PARAMETERS // 2
    breakdown = llama.eager.memory_breakdown
    assert (breakdown["parameters"], breakdown["gradients"], breakdown["optimizer"]) == (
        shard,
        shard,
        2 * shard,
    )
    assert sum(breakdown.values()) == llama.eager.peak_memory_bytes
    assert llama.compression_ratio == llama.eager.peak_memory_bytes / llama.compiled.peak_memory_bytes
    assert llama.eager.reserved_memory_bytes is None


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1", "ddp"])
def test_eager_against_eager_has_a_memory_ratio_of_one(pair, parallel):
    result = pair.benchmark("compile=eager", "accuracy=false", f"parallel={parallel}", "batch_size=16")
    assert result.compression_ratio == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("parallel", ["parallel=none", "parallel=ddp"])
def test_peak_of_a_model_that_is_all_weights(single, parallel):
    """Weights and two moments stay; gradients and AdamW's temporaries for the largest tensor come on top."""
    sizes = ("model.config.width=256", "model.config.layers=8", "batch_size=1", "seq_len=1")
    result = single.benchmark("model=toy", *sizes, parallel, "compile=none", "accuracy=false")
    expected = 16 * result.model.parameters + 3 * 4 * 256 * 1024
    assert result.eager.peak_memory_bytes == pytest.approx(expected, rel=0.02)


def test_transient_peak_is_exact():
    def run():
        first = torch.empty(1000)
        second = torch.empty(3000)
        del first, second
        torch.empty(2000)

    assert allocations(run) == (16_000, 0)


def with_a_missed_free(ranks):
    probes = []

    def first_is_off(step):
        rise, left_over = allocations(step)
        probes.append(rise)
        return (rise + 10**6, 10**6) if ranks.rank == 1 and len(probes) == 1 else (rise, left_over)

    with mock.patch("distbench.measure.memory.allocations", first_is_off):
        return run_benchmark(ranks, [*TINY, "model=toy", "compile=eager", "accuracy=false"])


def test_probe_that_missed_a_free_is_taken_again(pair):
    assert pair.call(with_a_missed_free)[0].compression_ratio == pytest.approx(1, abs=0.005)


def test_cpu_attention_is_counted():
    query = torch.randn(1, 12, 64, 64, requires_grad=True)
    counter = OpCounter()
    with counter.watch("forward"):
        output = F.scaled_dot_product_attention(query, query, query).sum()
    assert counter.flops == 12_582_912
    with counter.watch("backward"):
        output.backward()
    assert counter.flops == 3 * 12_582_912


def training_flops(overrides, length):
    construct = find_blueprint(load_config(overrides).model).construct
    counter = OpCounter()
    with FakeTensorMode():
        model, tokens = construct(), torch.zeros(1, length, dtype=torch.long)
        with counter.watch("forward"):
            loss = model(input_ids=tokens, labels=tokens)["loss"]
        with counter.watch("backward"):
            loss.backward()
    return counter.flops


def test_flops_match_the_published_figures():
    gpt2 = ["model=nanogpt", "model.config.bias=false", "model.config.vocab_size=50257"]
    assert training_flops(gpt2, 1024) == 874_944_921_600
    assert training_flops(["model=llama3_8b"], 8192) / 8192 == pytest.approx(57.91e9, abs=0.005e9)


def test_only_active_experts_count(pair):
    result = pair.benchmark("model=mixtral", "compile=none", "accuracy=false")
    expected = llama_flops(128, 32, active_ffn=2 * 128, router=4 * 64)
    assert result.eager.flops_per_step == pytest.approx(expected, rel=1e-4)


def test_tokens_are_exact_with_accumulation_and_padding(pair):
    quick = ("compile=none", "accuracy=false", "grad_accum=3")
    assert pair.benchmark(*custom("plain", "padded_batch"), *quick).eager.tokens_per_step == 2 * 3 * (8 + 3)
    without = pair.benchmark(*custom("plain", "batch_without_tokens"), *quick).eager
    assert (without.tokens_per_step, without.tokens_per_s) == (None, None)
    assert without.sequences_per_s == pytest.approx(2 * 3 * 2 * 1000 / without.step_ms)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("AMD Instinct MI300X", 1300),
        ("NVIDIA A10", None),
        ("NVIDIA H20", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_peak_by_device_name(name, tflops):
    assert datasheet_flops(name, torch.bfloat16) == (tflops and tflops * 1e12)


def test_overlapping_spans_count_once():
    assert covered([(5, 7), (0, 3), (1, 2), (2, 4)]) == 6
