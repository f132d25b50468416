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
from distbench.recipe.ends import find_label_shift
from distbench.transforms import chunked_loss
from distbench.workload.prepare import prepare


def tuning(*overrides, ranks=2):
    return prepare(load_config([*TINY, "recipe=tuned", *overrides]), cpu_ranks(ranks)).recipe


def test_the_loss_is_probed_on_the_cpu_whatever_the_device():
    """BERT's position ids are a buffer, which on a GPU could not meet the probe's batch. Meta stands in."""
    config, devices = load_config([*TINY, "recipe=tuned", "model=bert"]), set()

    def probe(spare, head, batch):
        devices.update(tensor.device.type for tensor in (*spare.buffers(), *batch.values()))
        return find_label_shift(spare, head, batch)

    with mock.patch("distbench.recipe.levers.find_label_shift", probe):
        recipe = prepare(config, replace(cpu_ranks(2), device=torch.device("meta"))).recipe
    assert devices == {"cpu"}
    assert "chunked_loss" in recipe.levers


class _Head(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.head = nn.Linear(8, 50, bias)

    def forward(self, hidden, labels=None):
        return self.head(hidden)


@given(st.integers(1, 3000), st.booleans(), st.sampled_from([1, 100]), st.sampled_from([0, 0.9]))
def test_chunked_loss_and_gradients_are_those_of_cross_entropy(tokens, bias, spread, ignored):
    torch.manual_seed(tokens)
    plain, hidden = _Head(bias), (spread * torch.randn(1, tokens, 8)).requires_grad_()
    labels = torch.randint(50, (1, tokens))
    labels[:, 1:][torch.rand(1, tokens - 1) < ignored] = -100
    chunked = copy.deepcopy(plain)
    chunked_loss.apply_chunked_loss(chunked, "head", False, chunked_loss.exponentiate)
    logits = plain.double()(hidden.double())[0]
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


def test_lever_is_switched_off_by_name():
    assert tuning("tuned.chunked_loss=false", "tuned.keep_memory=false").levers == (
        "fused_optimizer",
        "end_units",
        "keep_last_block",
        "shared_memory",
    )


def test_loss_with_more_than_cross_entropy_is_left_alone():
    assert "chunked_loss" in tuning("model=mixtral").levers
    with_router_loss = tuning("model=mixtral", "model.config.output_router_logits=true")
    assert "chunked_loss" not in with_router_loss.levers
    assert "auxiliary loss" in with_router_loss.notes[0]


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
    ],
)
def test_lever_that_cannot_act_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        tuning(*overrides)
