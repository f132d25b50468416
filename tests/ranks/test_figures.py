"""Each figure against a second way of getting it."""

from statistics import median
from unittest import mock

import pytest
from ranks_pool import TINY, custom, run_benchmark

from distbench.measure.memory import allocations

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
