"""recipe=tuned: which levers act, and the arithmetic of the chunked loss."""

import copy
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from ranks_pool import TINY, cpu_ranks, custom
from torch import nn

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.measure.counting import OpCounter
from distbench.parallel.vocabulary import Scaling
from distbench.recipe.ends import HeadLoss, NoPlainHead, find_loss
from distbench.transforms import chunked_loss
from distbench.workload.prepare import prepare


def tuning(*overrides, ranks=2):
    return prepare(load_config([*TINY, "recipe=tuned", *overrides]), cpu_ranks(ranks)).recipe


def test_the_loss_is_probed_on_the_cpu_whatever_the_device():
    """BERT's position ids are a buffer, which on a GPU could not meet the probe's batch. Meta stands in."""
    config, devices = load_config([*TINY, "recipe=tuned", "model=bert"]), set()

    def probe(spare, head, batch):
        devices.update(tensor.device.type for tensor in (*spare.buffers(), *batch.values()))
        return find_loss(spare, head, batch)

    with mock.patch("distbench.recipe.levers.find_loss", probe):
        recipe = prepare(config, replace(cpu_ranks(2), device=torch.device("meta"))).recipe
    assert devices == {"cpu"}
    assert "chunked_loss" in recipe.levers


class _Head(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.head = nn.Linear(8, 50, bias)

    def forward(self, hidden, labels=None):
        return self.head(hidden)


@given(
    *(st.integers(1, 3000), st.booleans(), st.sampled_from([1, 100]), st.sampled_from([0, 0.9])),
    *(st.sampled_from([1, 0.125]), st.sampled_from([None, 2, 30]), st.booleans(), st.booleans()),
)
def test_chunked_loss_and_gradients_are_those_of_cross_entropy(
    tokens, bias, spread, ignored, scale, cap, labelled_only, padded
):
    spread = min(spread, cap or spread)  # far beyond the cap, fp32 rounds every gradient to zero
    torch.manual_seed(tokens)
    plain, hidden = _Head(bias), (spread * torch.randn(1, tokens, 8)).requires_grad_()
    labels = torch.randint(50, (1, tokens))
    labels[:, 1:][torch.rand(1, tokens - 1) < ignored] = -100
    chunked = copy.deepcopy(plain)
    loss = HeadLoss(scaling=Scaling(scale, cap))
    how = chunked_loss.Chunking(loss, labelled_only=labelled_only, padded=padded)
    chunked_loss.apply_chunked_loss(chunked, "head", how)
    logits = scale * plain.double()(hidden.double())[0]
    logits = cap * torch.tanh(logits / cap) if cap else logits
    losses = F.cross_entropy(logits, labels[0]), chunked(hidden=hidden, labels=labels)["loss"]
    wanted, got = (
        [loss, *torch.autograd.grad(3 * loss, [hidden, *model.parameters()])]
        for loss, model in zip(losses, (plain, chunked), strict=True)
    )
    for expected, actual in zip(wanted, got, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()
    with torch.no_grad():
        evaluated = chunked(hidden=hidden, labels=labels)
    assert evaluated["loss"].item() == pytest.approx(losses[0].item(), rel=1e-5)
    assert evaluated["hits"].sum() == (logits.argmax(-1) == labels[0]).sum()


@pytest.mark.parametrize(("labelled", "chunks"), [(0, 1), (251, 1), (252, 2), (1001, 4)])
def test_only_labelled_tokens_get_logits_in_chunks_of_one_shape_and_the_flops_stay(labelled, chunks):
    shapes, model, counter = [], _Head(bias=False), OpCounter()

    def kernel(logits, *more):
        shapes.append((*logits.shape, logits.stride(0)))
        return chunked_loss.exponentiate(logits, *more)

    chunked_loss.apply_chunked_loss(
        model, "head", chunked_loss.Chunking(HeadLoss(), kernel, None, True, True)
    )
    labels = torch.full((1, 1001), -100)
    labels[0, torch.randperm(1001)[:labelled]] = 7
    with counter.watch("forward"):
        loss = model(hidden=torch.randn(1, 1001, 8, requires_grad=True), labels=labels)["loss"]
    assert shapes == chunks * [(251, 50, 64)]
    assert counter.flops == 3 * 2 * 1001 * 8 * 50
    assert (loss > 0) == (labelled > 0)


class _Loss(_Head):
    def __init__(self, change, extra=lambda logits: 0):
        super().__init__(bias=False)
        self.change, self.extra = change, extra

    def forward(self, hidden, labels=None):
        logits = self.change(self.head(hidden))
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": F.cross_entropy(logits[0], labels[0]) + self.extra(logits)}


def _found(model):
    return find_loss(model, "head", {"hidden": torch.randn(1, 8, 8), "labels": torch.arange(8)[None]})


@pytest.mark.parametrize(
    ("change", "scale", "cap"),
    [
        (lambda x: x, 1, None),
        (lambda x: x / 6, 1 / 6, None),
        (lambda x: torch.tanh(x / 30) * 30, 1, 30),
        (lambda x: torch.tanh(x / 7.5) * 15, 2, 15),
    ],
)
def test_the_scale_and_the_cap_are_read_from_what_the_model_does(change, scale, cap):
    scaling = _found(_Loss(change)).scaling
    assert (scaling.scale, scaling.cap) == (pytest.approx(scale, rel=1e-6), cap)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (_Loss(lambda x: x.clamp(-20, 20)), "more to its logits"),
        (_Loss(lambda x: x + torch.arange(50)), "more to its logits"),
        (_Loss(lambda x: -x), "more to its logits"),
        (_Loss(lambda x: x / 2, lambda x: 1e-4 * x.logsumexp(-1).square().mean()), "another value"),
    ],
)
def test_any_other_loss_is_left_alone(model, reason):
    with pytest.raises(NoPlainHead, match=reason):
        _found(model)


def test_lever_is_switched_off_by_name():
    assert tuning(
        "tuned.chunked_loss=false", "tuned.keep_memory=false", "tuned.shared_memory=false"
    ).levers == (*("fused_optimizer", "end_units", "keep_last_block", "optimizer_in_backward"),)


def test_a_routers_loss_is_found_with_its_weight():
    assert tuning("model=mixtral").loss == HeadLoss(shifted=True)
    keys = ("model.config.output_router_logits=true", "model.config.router_aux_loss_coef=0.25")
    assert tuning("model=mixtral", *keys).loss == HeadLoss(shifted=True, balancing=0.25)
    with mock.patch("distbench.recipe.ends.balancing_weight", return_value=0.5):
        assert "another value" in tuning("model=mixtral", *keys).notes[0]


def test_a_probe_of_the_loss_that_fails_gives_its_error():
    with mock.patch.object(transformers.LlamaModel, "forward", side_effect=KeyError("planted")):
        assert "raised KeyError: 'planted'" in tuning().notes[0]
        with pytest.raises(BadInput, match="raised KeyError: 'planted'"):
            tuning("tuned.chunked_loss=true")


def test_sgd_is_fused_only_where_torch_can():
    assert "fused_optimizer" not in tuning("optimizer=sgd").levers
    assert "fused_optimizer" in tuning("optimizer=sgd", "parallel=ddp").levers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("recipe=stock", "tuned.end_units=true"), "needs recipe=tuned"),
        (("tuned.others=false",), "would be the stock one"),
        (("tuned.chunked_loss=true", "task=infer"), "needs task=train"),
        (("tuned.chunked_loss=true", *custom("plain")), "needs a linear head"),
        (("tuned.end_units=true", "model=nanogpt"), "not tied"),
        (("tuned.shared_memory=true", "parallel=ddp"), "needs parallel=fsdp"),
        (("tuned.compiled_loss=true", "compile=none"), "needs a compile back end"),
        (("tuned.labelled_only=true",), "needs tokens without a label"),
        (("tuned.labelled_only=true", "model=bert"), "needs more than one chunk"),
        (("tuned.padded_head=true",), "needs device=cuda"),
        (("tuned.recompute_pointwise=true",), "needs compile=inductor"),
        (
            ("tuned.recompute_pointwise=true", "compile=inductor", "checkpointing=full"),
            "without checkpointing",
        ),
        (("tuned.optimizer_in_backward=true", "max_grad_norm=1"), "needs no max_grad_norm"),
        (("tuned.optimizer_in_backward=true", "grad_accum=2"), "needs grad_accum=1"),
        (("tuned.optimizer_in_backward=true", "precision=fp16"), "needs bf16 or fp32"),
        (("tuned.optimizer_in_backward=true", "compile.scope=model"), "outside the compiled graphs"),
        (("tuned.keep_gathered=true", "grad_accum=2"), "needs parallel.reshard_after_forward=false"),
        (("tuned.direct_collectives=true", "tuned.shared_memory=false"), "needs tuned.shared_memory"),
    ],
)
def test_lever_that_cannot_act_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        tuning(*overrides)
