"""What a plan knows of the levers that change the work of a step."""

import pytest
from planning import plan

LLAMA = "model=llama3_8b model.config.num_hidden_layers=4 recipe=tuned seq_len=2048"


def with_and_without(lever, keys):
    on, off = plan(keys), plan(f"{keys} tuned.{lever}=false")
    assert set(on.levers) - set(off.levers) == {lever}
    return on, off


def model_flops(planned):
    return planned.mfu * planned.step_ms


@pytest.mark.parametrize(
    ("lever", "keys"),
    [
        ("padded_head", "model=gpt2 batch_size=8 seq_len=1024"),
        ("labelled_only", "model=bert batch_size=32 seq_len=512"),
    ],
)
def test_a_smaller_or_aligned_head_is_quicker_for_the_same_flops(lever, keys):
    on, off = with_and_without(lever, f"{keys} recipe=tuned model.config.num_hidden_layers=2")
    assert on.compiled.parts_ms["products"] < 0.8 * off.compiled.parts_ms["products"]
    assert model_flops(on) == pytest.approx(model_flops(off), rel=1e-6)


def test_recomputing_costs_the_compiled_arm_two_passes_over_what_it_does_not_keep():
    on, off = with_and_without("recompute_pointwise", LLAMA)
    assert on.eager == off.eager
    assert off.compiled.step_ms < on.compiled.step_ms < 1.03 * off.compiled.step_ms


def test_gradients_that_are_used_up_in_backward_lower_the_peak():
    keys = "model=llama3_70b recipe=tuned checkpointing=full seq_len=2048 compile=none"
    on, off = with_and_without("optimizer_in_backward", keys)
    shard = 4 * on.parameters / 8
    assert on.memory_breakdown["optimizer"] == off.memory_breakdown["optimizer"]
    assert 0.8 * shard < off.peak_memory_bytes - on.peak_memory_bytes < shard


def test_weights_that_stay_gathered_are_sent_once_a_step():
    on, off = with_and_without("keep_gathered", f"{LLAMA} grad_accum=8 parallel.reshard_after_forward=false")
    assert (
        off.collective_bytes["all_gather"] == 8 * on.collective_bytes["all_gather"] == 8 * 2 * on.parameters
    )
