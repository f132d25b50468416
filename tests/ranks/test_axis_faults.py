"""Faults of the axes that raise no error. The accuracy check must catch each, and name the axis."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks_pool import run_for_losses

from distbench.data.labels import targets_of
from distbench.parallel import context, gradients, tensor
from distbench.parallel.collectives import own_piece
from distbench.parallel.mesh import EXPERT
from distbench.transforms import split_loss

connect_embedding, apply_tensor, cut_by = tensor._connect_embedding, tensor.apply, gradients.cut_by
own_targets = split_loss.own_targets


def embedding_loses_its_gradient():
    def connect(table, add_up):
        def lossy(partial):
            total = add_up(partial)
            return total.detach() + 0 * total if torch.compiler.is_compiling() else total

        connect_embedding(table, lossy)

    return [mock.patch.object(tensor, "_connect_embedding", connect)]


def head_norms_are_reduced_in_each_backward():
    """As transformers does it: what has accumulated so far is added up again."""

    def apply(module, plan, line, blocks):
        def watch(norm, _inputs):
            if not hasattr(norm.weight, "watched") and norm.weight.requires_grad:
                norm.weight.watched = norm.weight.register_post_accumulate_grad_hook(reduce)

        def reduce(weight):
            dist.all_reduce(weight.grad, group=line.group)

        for path, part in module.named_modules():
            if path.endswith(("q_norm", "k_norm")):
                part.register_forward_pre_hook(watch)
                norms.add(f"{path}.weight")
        apply_tensor(module, plan, line, blocks)

    norms = set()
    skipped = mock.patch.object(
        gradients, "cut_by", lambda axis, cuts: set() if axis == EXPERT else cut_by(axis, cuts) | norms
    )
    return [mock.patch.object(tensor, "apply", apply), skipped]


def positions_start_again():
    return [
        mock.patch.object(context, "_own_positions", lambda ids, line: ids[:, : ids.shape[1] // line.size])
    ]


def labels_are_shifted_locally():
    def locally(labels, shifted, stretch):
        if stretch is None:
            return own_targets(labels, shifted, stretch)
        return targets_of(own_piece(labels, stretch, 1), shifted), 1 / stretch.size

    return [mock.patch.object(split_loss, "own_targets", locally)]


def experts_keep_the_ordinary_divisor():
    return [mock.patch.object(gradients, "cut_by", lambda axis, cuts: set())]


def with_fault(ranks, fault, keys):
    with ExitStack() as stack:
        for patch in fault():
            stack.enter_context(patch)
        return run_for_losses(ranks, ["compile=none", "diagnose=false", "steps=1", *keys.split()])


@pytest.mark.parametrize(
    ("fault", "keys", "worst"),
    [
        (positions_start_again, "model=llama parallel.context=2", "self_attn"),
        (labels_are_shifted_locally, "model=llama parallel.context=2", ""),
        (experts_keep_the_ordinary_divisor, "model=mixtral parallel.expert=2", "experts"),
        (experts_keep_the_ordinary_divisor, "model=mixtral precision=bf16 parallel.expert=2", "experts"),
    ],
)
def test_the_check_blames_the_axis(pair, fault, keys, worst):
    result = pair.call(with_fault, fault, keys)[0]
    assert (result.status, result.accuracy.stage) == ("fail_accuracy", "sharding")
    assert worst in result.accuracy.worst.tensor
    assert result.accuracy.notes[-1] == f"the eager arm passes with {keys.split()[-1].replace('=2', '=1')}"


def test_an_embedding_that_loses_its_gradient_when_compiled(pair):
    keys = "model=llama model.config.num_hidden_layers=1 parallel.tensor=2"
    result = pair.call(
        with_fault, embedding_loses_its_gradient, f"{keys} compile=aot_eager compile.scope=model"
    )[0]
    worst = result.accuracy.worst
    assert (result.status, result.accuracy.stage) == ("fail_accuracy", "compiling")
    assert (worst.tensor, worst.arm) == ("gradient of model.embed_tokens.weight", "compiled")


def test_head_norms_that_are_reduced_again_while_gradients_accumulate(pair):
    keys = "model=qwen3_8b parallel.tensor=2 grad_accum=3 parallel.sync_micro_steps="
    fault = head_norms_are_reduced_in_each_backward
    synced, kept = (pair.call(with_fault, fault, keys + each)[0] for each in ("true", "false"))
    assert (synced.status, kept.status, kept.accuracy.failed_tensors) == ("pass", "fail_accuracy", 4)
    assert kept.accuracy.worst.tensor.endswith(("q_norm.weight", "k_norm.weight"))


@pytest.mark.parametrize("seed", [3, 4])
def test_a_router_that_the_split_tips_in_bf16_is_no_fault(pair, seed):
    """With these seeds a token went to another expert, after the step and before it."""
    keys = ("model=mixtral", "parallel.tensor=2", "precision=bf16", "compile=none", "accuracy=only")
    accuracy = pair.train(*keys, f"seed={seed}").accuracy
    assert accuracy.status == "pass"
    assert any("again after a step" in line for line in accuracy.checked)
