"""The parts of the accuracy check, on made tensors."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from distbench.accuracy import float64, sketch
from distbench.accuracy.nudge import nudged
from distbench.accuracy.timed import judge_timed_losses
from distbench.accuracy.tolerance import deviation, deviations, failures, judge


def test_gradient_that_is_zero_in_theory_may_hold_rounding_but_no_signal():
    generator = torch.Generator().manual_seed(0)
    weight, noise = torch.randn(2, 64, generator=generator, dtype=torch.float64)
    exact = {"weight": weight, "key bias": 1e-17 * noise}
    baseline = {
        "weight": deviation(weight.float(), weight),
        "key bias": deviation(0 * noise, exact["key bias"]),
    }

    def excess(bias):
        found = {**baseline, "key bias": deviation(bias, exact["key bias"])}
        return judge(found, [baseline], torch.float32)[1].excess

    assert excess(1e-7 * noise) < 1 < excess(1e-3 * noise)


def test_missing_or_misshapen_tensor_fails():
    exact = torch.ones(4, dtype=torch.float64)
    baseline = {"a": deviation(exact, exact), "b": deviation(exact, exact)}
    readings = judge({"a": deviation(torch.ones(1), exact)}, [baseline], torch.float32)
    assert [reading.excess for reading in readings] == [math.inf, math.inf]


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
