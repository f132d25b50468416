"""The accuracy check passes right models and catches planted faults, on two real ranks."""

import gc
import math
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks_pool import TINY, custom

from distbench.accuracy import check as accuracy
from distbench.accuracy import trial
from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.parallel.strategy import local
from distbench.workload.assemble import build_model
from distbench.workload.prepare import prepare
from distbench.workload.tasks.train import Training

SMALL = "model.layers.1.self_attn.q_proj.weight"  # at initialisation, a thousandth of the head's gradient
NORM = "model.layers.0.input_layernorm.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"


def check(ranks, variants, plant=None):
    """The reference's verdict for each list of overrides. They share their compiled graphs."""
    verdicts = []
    configs = [load_config([*TINY, *overrides]) for overrides in variants]
    with compiling(configs[0].compile, blocks=8) as compiler, ExitStack() as stack:
        if plant:
            stack.enter_context(plant(ranks))
        for config in configs:
            workload = prepare(config, ranks)
            job = SimpleNamespace(step=lambda arm: None)
            under_way = accuracy.Check.after(workload, trial.Harness(ranks, compiler, job), 1024.0, 1)
            accuracy.check_against_reference(under_way)
            verdicts.append(under_way.accuracy)
            gc.collect()
            gc.freeze()  # or each of the next check's collections would walk all that the compiler keeps
    return verdicts


def after_building(change):
    def build(*arguments, **options):
        model = build_model(*arguments, **options)
        change(model)
        return model

    return mock.patch.object(trial, "build_model", build)


def on_gradient(name, change):
    backward = Training.backward

    def faulty(self, batches):
        loss = backward(self, batches)
        change(local(self.weights[name].grad))
        return loss

    return mock.patch.object(Training, "backward", faulty)


def summed(ranks):
    def undo_averaging(model):
        for part in model.modules():
            if isinstance(part, torch.distributed.fsdp.FSDPModule):
                part.set_force_sum_reduction_for_comms(True)
                part.set_gradient_divide_factor(1.0)

    return after_building(undo_averaging)


def zeroed(ranks):
    return on_gradient(SMALL, lambda gradient: gradient.zero_())


def flipped(ranks):
    return on_gradient(NORM, lambda gradient: gradient.neg_())


def one_percent(ranks):
    return on_gradient(DOWN, lambda gradient: gradient.mul_(1.01))


def not_a_number(ranks):
    return on_gradient(DOWN, lambda gradient: gradient[0, :1].fill_(math.nan) if ranks.rank == 1 else None)


def stale_optimizer(ranks):
    update = Training.update

    def skips_one(self):
        self.weights[NORM].grad = None
        update(self)

    return mock.patch.object(Training, "update", skips_one)


def miscompile(graph, example_inputs):
    """A back end that lowers SiLU to GELU."""
    for node in graph.graph.nodes:
        if node.target is torch.nn.functional.silu:
            node.target, node.kwargs = torch.nn.functional.gelu, {}
    graph.recompile()
    return graph


def miscompiled(ranks):
    return mock.patch.object(torch._dynamo, "lookup_backend", lambda name: miscompile)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_clean_model_passes_for_20_seeds(pair, precision):
    variants = [["compile=inductor", f"precision={precision}", f"seed={seed}"] for seed in range(20)]
    verdicts = pair.call(check, variants)[0]
    assert [verdict.status for verdict in verdicts] == ["pass"] * 20
    # The loss, and a gradient and an update for each of 21 parameters.
    assert {(verdict.scope, verdict.tensors) for verdict in verdicts} == {("full", 43)}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("plant", "stage", "tensor", "failed"),
    [
        (summed, "sharding", "gradient of", 21),
        (zeroed, "step", f"gradient of {SMALL}", 1),
        (flipped, "step", f"gradient of {NORM}", 1),
        (one_percent, "step", f"gradient of {DOWN}", 1),
        (not_a_number, "step", f"gradient of {DOWN}", 2),
        (stale_optimizer, "optimizer", f"updated {NORM}", 1),
        (miscompiled, "compiling", "gradient of", None),
    ],
)
def test_planted_fault_is_caught(pair, precision, plant, stage, tensor, failed):
    [verdict] = pair.call(check, [["compile=eager", f"precision={precision}"]], plant)[0]
    assert (verdict.status, verdict.stage) == ("fail_accuracy", stage)
    assert verdict.worst.tensor.startswith(tensor)
    assert verdict.worst.error is None or verdict.worst.error > verdict.worst.allowance
    assert failed in (None, verdict.failed_tensors)


def wrong_on(steps):
    def plant(ranks):
        def backward(self, batches):
            loss = plain_backward(self, batches)
            first = (self.workload.step_batches(step)[0]["labels"] for step in steps)
            if in_compiled_arm() and any(torch.equal(labels, batches[0]["labels"]) for labels in first):
                local(self.weights[DOWN].grad).mul_(1.02)
            return loss

        plain_backward = Training.backward
        return mock.patch.object(Training, "backward", backward)

    return plant


def in_compiled_arm():
    return torch._dynamo.eval_frame._stance.stance == "default"


def with_fault_on(ranks, steps):
    return check(ranks, [["compile=eager", "precision=bf16"]], wrong_on(steps))[0]


def test_in_half_precision_a_fault_must_outlast_one_batch_as_a_tipped_router_does_not(pair):
    once, always = (pair.call(with_fault_on, steps)[0] for steps in ([0], [0, 1, 2]))
    assert (once.status, always.status, always.stage) == ("pass", "fail_accuracy", "compiling")
    assert once.notes[0].startswith("1 tensor(s) of the compiled arm were off on the first batch")


def test_miscompiled_inference_is_caught(pair):
    [verdict] = pair.call(check, [["compile=eager", "task=infer"]], miscompiled)[0]
    assert (verdict.status, verdict.stage, verdict.worst.tensor) == (
        "fail_accuracy",
        "compiling",
        "output logits",
    )


def test_twin_is_checked_when_the_reference_does_not_fit(pair):
    deep = ["model.config.num_hidden_layers=8", "compile=eager", "accuracy=only"]
    reduced, hopeless = (
        pair.benchmark(*deep, f"reference_memory={size}").accuracy for size in ("8MiB", "1KiB")
    )
    assert (reduced.status, reduced.scope, reduced.tensors) == ("pass", "reduced", 43)
    assert "2 layer(s)" in reduced.notes[0]
    # The loss, the logits and the gradients of all eight layers.
    assert reduced.timed_tensors == hopeless.timed_tensors == 2 + 3 + 8 * 9
    assert reduced.not_checked[0].startswith("the full size against fp64")
    assert (hopeless.status, hopeless.scope, hopeless.tensors) == ("unchecked", None, None)


def test_fault_beyond_the_twin_shows_on_the_timed_graphs(pair):
    result = pair.benchmark(*custom("wrong_in_last_block"), "compile=eager", "reference_memory=200KiB")
    assert (result.status, result.accuracy.scope) == ("fail_accuracy", "reduced")
    assert (result.accuracy.worst.against, result.accuracy.stage) == ("eager on the timed model", "compiling")


@pytest.mark.parametrize(
    ("build", "status", "note"),
    [
        ("functional_dropout", "pass", "eval mode"),
        ("always_random", "eager_two_runs_differ", "differ"),
        ("fp32_only", "unchecked", "does not run in fp64"),
        ("unlike_itself_in_fp64", "unchecked", "a fault could hide"),
        ("on_a_threshold", "pass", "nudged"),
    ],
)
def test_awkward_models(pair, build, status, note):
    result = pair.benchmark(*custom(build), "compile=eager", "accuracy=only")
    assert result.status == result.accuracy.status == status
    assert note in " ".join(result.accuracy.notes)


def test_no_check_is_no_pass(pair):
    assert pair.benchmark("model=toy", "compile=none", "accuracy=false").status == "unchecked"


def test_empty_comparison_fails(pair):
    result = pair.benchmark(*custom("no_tensors"), "task=infer", "compile=none")
    assert (result.status, result.accuracy.tensors) == ("fail_accuracy", 0)
