"""The verdict is about what was timed: those graphs, at that depth and length, after training."""

import itertools
import math
from unittest import mock

import planted
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ranks_pool import TINY, custom, run_benchmark
from torch import nn

from distbench.accuracy import check, float64, sketch
from distbench.accuracy.nudge import nudged
from distbench.accuracy.timed import judge_timed_losses
from distbench.accuracy.tolerance import deviation, deviations, failures
from distbench.views.table import print_result
from distbench.workload.tasks.train import Training

SMALL = (
    "model.config.layers=3",
    "model.config.width=32",
    "model.config.past=16",
    "batch_size=2",
    "seq_len=24",
)
REDUCED = "reference_memory=2200KiB"  # room for a twin at a shorter length
LAST = "model.layers.2.mlp.down_proj"


def with_short_twins(ranks, overrides):
    with mock.patch.object(check, "_SHORT_LENGTH", 8):
        return run_benchmark(ranks, [*TINY, *overrides])


def run_planted(pool, fault, size, *overrides):
    return pool.call(with_short_twins, [*planted.keys_of(fault, size), *SMALL, *overrides])[0]


@pytest.mark.parametrize(
    ("fault", "overrides", "tensor"),
    [
        ("deep_gradient", [REDUCED], f"gradient of {LAST}.weight"),
        ("deep_gradient", [REDUCED, "parallel=fsdp1"], f"gradient of {LAST}.weight"),
        ("long_gradient", ["reference_memory=1200KiB"], "gradient of model.layers.0"),
        ("noise", ["reference_memory=1200KiB"], ""),
        ("after_a_step", [], ""),
        ("every_second_step", [REDUCED], ""),
        ("buffer", [], f"state {LAST}.running_mean"),
        ("integer_output", ["task=infer", "parallel=none"], "integer output guesses"),
        ("dropout_scale", [], ""),
        ("deep_gradient", ["reference_memory=1KiB", "parallel=ddp"], f"gradient of {LAST}.weight"),
    ],
)
def test_five_percent_in_compiled_code_fails(pair, fault, overrides, tensor):
    result = run_planted(pair, fault, 0.05, *overrides)
    accuracy = result.accuracy
    assert (result.status, accuracy.stage) == ("fail_accuracy", "compiling")
    assert (accuracy.worst.against, accuracy.worst.tensor[: len(tensor)]) == (
        "eager on the timed model",
        tensor,
    )
    assert len(result.compiled.samples_ms) == 2
    if "1200KiB" in str(overrides):
        assert accuracy.notes[0].endswith("batch 1 x 8")


def test_a_reduced_pass_says_so_and_names_what_it_left_out(pair, capsys):
    print_result(run_planted(pair, "none", 0, REDUCED, "steps=3"))
    text = " ".join(capsys.readouterr().out.split())
    assert "status pass (reduced check)" in text
    assert "the timed graphs against eager, at full size, after training: the loss, 1 output(s)" in text
    assert "1 output(s) and 33 gradient(s)" in text
    assert "the arms' timed losses against each other NOT checked: the full size against fp64" in text


def test_what_another_order_of_summation_can_do_to_a_gradient_passes_and_one_percent_does_not(pair):
    results = [run_planted(pair, "deep_gradient", size, REDUCED, "accuracy=only") for size in (0.002, 0.01)]
    assert [result.status for result in results] == ["pass", "fail_accuracy"]


def with_other_masks(ranks, overrides):
    """A back end that draws its own dropout masks, as inductor does."""

    def backend(graph, example_inputs):
        return lambda *inputs: (torch.rand(()), graph(*inputs))[1]

    with mock.patch.object(torch._dynamo, "lookup_backend", lambda name: backend):
        return run_benchmark(ranks, [*TINY, *overrides])


@pytest.mark.parametrize(("size", "status"), [(0, "pass"), (0.5, "fail_accuracy")])
def test_dropout_with_other_masks_is_held_to_its_own_noise(pair, size, status):
    result = pair.call(with_other_masks, [*planted.keys_of("dropout_scale", size), *SMALL, REDUCED])[0]
    assert result.status == status
    assert any("the arms draw other random numbers" in line for line in result.accuracy.not_checked)
    assert any(line.startswith("compiled graphs without dropout") for line in result.accuracy.checked)


def test_other_masks_are_noticed_though_the_only_output_is_a_loss_that_hardly_moves(pair):
    result = pair.call(with_other_masks, ["model=gpt2", "recipe=tuned", "precision=bf16", "steps=1"])[0]
    assert (result.status, "chunked_loss" in result.levers) == ("pass", True)
    assert any("the arms draw other random numbers" in line for line in result.accuracy.not_checked)


def with_stale_weights(ranks):
    """The optimizer's fp32 weights never reach the bf16 model."""

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    with mock.patch.object(Training, "update", update):
        keys = ("model=toy", "parallel=ddp", "precision=bf16", "compile=none", "learning_rate=0.01")
        return run_benchmark(ranks, [*TINY, *keys, "accuracy=only"])


def test_an_eager_fault_that_shows_only_after_a_step(pair):
    accuracy = pair.call(with_stale_weights)[0].accuracy
    assert (accuracy.status, accuracy.worst.against) == ("fail_accuracy", "fp64 after a step")


def stateful(build, *overrides, batch="custom_models.batch"):
    return (*custom("plain"), f"model.build=stateful_models.{build}", f"model.batch={batch}", *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=fsdp",
        "parallel=fsdp checkpointing=full compile=none",
        "parallel=ddp grad_accum=2",
        "parallel=fsdp1 model.config.kept_as=attribute",
        "parallel=ddp model.config.kept_as=frozen",
    ],
)
def test_a_right_model_whose_router_bias_moves_passes(pair, overrides):
    result = pair.benchmark(*stateful("balanced_router", *overrides.split()))
    assert result.status == "pass"
    assert ("2 moving buffer(s)" in result.accuracy.checked[0]) == ("frozen" not in overrides)


def test_compiled_recomputation_that_reads_a_moved_bias_is_named(pair):
    """torch recomputes from the buffer that forward has just overwritten, so the gradient is really wrong."""
    accuracy = pair.benchmark(*stateful("balanced_router", "checkpointing=full", "accuracy=only")).accuracy
    assert (accuracy.status, accuracy.stage) == ("fail_accuracy", "compiling")
    assert "the compiled arm passes with checkpointing=none" in accuracy.notes


def test_checkpointing_leaves_running_statistics_as_they_would_be(pair):
    results = [
        pair.benchmark(*stateful("batch_norm", f"checkpointing={mode}")) for mode in ("none", "selective")
    ]
    assert [result.status for result in results] == ["pass", "pass"]
    assert results[0].quality.last_loss == pytest.approx(results[1].quality.last_loss, rel=1e-6)


def test_integer_outputs_are_enough_to_compare(pair):
    result = pair.benchmark(*custom("only_integers"), "task=infer", "accuracy=only")
    assert (result.status, result.accuracy.tensors, result.accuracy.timed_tensors) == ("pass", 1, 1)


@pytest.mark.parametrize(
    ("eager", "compiled", "fails"),
    [
        ([2.1, 2.0, 2.2], [103, 99, 101], True),
        ([2.1, 2.0, 2.2], [0.5, 0.4, 0.6], True),
        ([2.1, 2.0, 2.2, 2.1], [2.0, 103, 2.1, 2.2], True),
        ([10.4, 5.0, 10.3, 5.1], [5.1, 10.5, 5.0, 10.4], False),  # one update halves a batch's loss
        ([2.0, 2.1, 2.2], [2.0, 2.1, 900], False),  # training diverges in the very last step
    ],
)
def test_timed_losses(eager, compiled, fails):
    assert bool(failures(judge_timed_losses(eager, compiled))) == fails


@given(st.integers(1, 3000), st.lists(st.floats(0, 1), max_size=4))
def test_sketches_of_shards_add_up_to_that_of_the_whole(elements, cuts):
    whole = torch.randn(elements, generator=torch.Generator().manual_seed(elements))
    edges = [0, *sorted(int(cut * elements) for cut in cuts), elements]
    with mock.patch.multiple(sketch, BUCKETS=32, CHUNK_ELEMENTS=256):
        parts = [sketch.sketch_part(whole[a:b], (elements,), a).values for a, b in itertools.pairwise(edges)]
        torch.testing.assert_close(sum(parts), sketch.sketch(whole).values, rtol=0, atol=1e-12)


@pytest.mark.parametrize("error", ["scale", "offset", "one element", "noise"])
def test_a_sketch_keeps_the_size_of_an_error(error):
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(512, 1, generator=generator) * torch.randn(
        4096, generator=generator
    )  # as one token's gradient
    wrong = {
        "scale": 1.05 * exact,
        "offset": exact + 0.01,
        "one element": exact.index_put((torch.tensor(300), torch.tensor(7)), torch.tensor(9.0)),
        "noise": exact + 0.01 * torch.randn(exact.shape, generator=generator),
    }[error]
    true, sketched = (
        deviation(wrong, exact),
        deviations({"a": sketch.sketch(wrong)}, {"a": sketch.sketch(exact)})["a"],
    )
    assert (sketched.size, sketched.error) == pytest.approx((true.size, true.error), rel=0.03)
    assert sketched.along == pytest.approx(true.along, abs=0.04 * true.error)


def test_infinities_must_match():
    masked, open_ = (sketch.sketch(torch.tensor([1.0, last])) for last in (-math.inf, 0.0))
    assert [deviations({"a": each}, {"a": masked})["a"].error for each in (masked, open_)] == [0, math.inf]


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_nudge_is_one_unit_of_rounding_and_is_undone_exactly(stored):
    model = nn.Linear(64, 64, dtype=stored)
    model.weight.data[0, :2] = torch.tensor([0, math.inf])
    before = model.weight.detach().clone()
    with nudged(model, torch.bfloat16, seed=1):
        assert torch.equal(model.weight[0, :2], before[0, :2])
        moves = (model.weight[1:].float() / before[1:].float() - 1).abs()
        assert 2**-9 < moves.mean() < moves.max() <= 2**-6
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("mask", ["causal", "bias", "padding"])
def test_attention_in_chunks_is_attention(mask):
    torch.manual_seed(0)
    query, key, value, bias = (
        torch.randn(2, heads, 11, width, dtype=torch.float64, requires_grad=True)
        for heads, width in ((4, 8), (2, 8), (2, 8), (4, 11))
    )
    masks = {
        "causal": {"is_causal": True},
        "bias": {"attn_mask": bias},
        "padding": {"attn_mask": bias[:, :1, :1] > -1},
    }

    def run():
        output = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **masks[mask])
        return output, torch.autograd.grad(
            output.square().sum(), [query, key, value, bias], materialize_grads=True
        )

    whole = run()
    with mock.patch.object(float64, "MOST_SCORES", 2 * 4 * 11 * 3), float64.in_float64(torch.float32, 2**30):
        chunked = run()
    assert chunked[0].grad_fn.name() == "CatBackward0"
    torch.testing.assert_close(chunked, whole, rtol=0, atol=1e-12)
