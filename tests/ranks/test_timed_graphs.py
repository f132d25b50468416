"""The verdict is about what was timed: those graphs, at that depth and length, after training."""

from unittest import mock

import planted
import pytest
import torch
from ranks_pool import TINY, custom, run_benchmark
from stateful_models import stateful

from distbench.accuracy import check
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
