"""Constructors that compute one weight from another, built in slices smaller than a layer."""

import os
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

from distbench.errors import ModelFault
from distbench.models import weights
from distbench.models.blueprint import Blueprint

WIDTH, DEPTH = 16, 6
CPU = torch.device("cpu")


def stack(relate):
    def construct():
        layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        with torch.no_grad():
            relate(layers)
        return layers

    return construct


def build(construct, seed=0, backwards=False):
    """The weight of each layer, as the shards would get it."""
    with mock.patch.object(weights, "SLICE_ELEMENTS", WIDTH * WIDTH + WIDTH):
        skeleton = weights.build_skeleton(Blueprint(construct, None), seed, CPU)
    assert not skeleton.notes  # which would say that it was built whole
    fill = weights.filler(skeleton, CPU, torch.clone)
    for path in [*map(str, range(DEPTH))][:: -1 if backwards else 1]:
        fill(path)
    return [layer.weight.detach() for layer in skeleton.module]


def assign(layer, value):
    layer.weight = nn.Parameter(value)


def copy_then_halve_the_source(layers):
    layers[-1].weight.copy_(layers[0].weight)
    layers[0].weight.mul_(0.5)


def copy_then_redraw_the_source(layers):
    nn.init.trunc_normal_(layers[0].weight)
    layers[-1].weight.copy_(layers[0].weight)
    layers[1].weight.copy_(layers[0].weight)
    nn.init.orthogonal_(layers[0].weight)


def chain(layers):
    for earlier, later in pairwise(layers):
        later.weight.copy_(2 * earlier.weight)


def from_a_dropped_layer(layers):
    template = nn.Linear(WIDTH, WIDTH)
    for layer in (layers[0], layers[-1]):
        layer.load_state_dict(template.state_dict())


def from_one_draw(layers):
    drawn = torch.randn(WIDTH, WIDTH)
    for layer in (layers[0], layers[-1]):
        assign(layer, drawn.clone())


def through_a_scratch_tensor(layers):
    scratch = torch.zeros(WIDTH, WIDTH, device=layers[-1].weight.device)
    scratch += layers[0].weight
    layers[-1].weight[:] = scratch


def unless_on_meta(layers):
    if not layers[-1].weight.is_meta:
        layers[-1].weight.copy_(layers[0].weight)


def same(w):
    return w[-1], w[0]


RELATIONS = {
    "copy": (lambda m: m[-1].weight.data.copy_(m[0].weight.data), same),
    "copy to an earlier one": (lambda m: m[0].weight.copy_(m[-1].weight), same),
    "state dict": (lambda m: m[-1].load_state_dict(m[0].state_dict()), same),
    "data": (lambda m: setattr(m[-1].weight, "data", m[0].weight.data.clone()), same),
    "transposed": (lambda m: assign(m[-1], m[0].weight.T.clone()), lambda w: (w[-1], w[0].T)),
    "added": (lambda m: m[-1].weight.zero_().add_(m[0].weight), same),
    "out": (lambda m: torch.add(m[0].weight, m[2].weight, out=m[-1].weight), lambda w: (w[-1], w[0] + w[2])),
    "rows": (lambda m: m[-1].weight[:4].copy_(m[0].weight[4:8]), lambda w: (w[-1][:4], w[0][4:8])),
    "source halved": (copy_then_halve_the_source, lambda w: (w[-1], 2 * w[0])),
    "source redrawn": (copy_then_redraw_the_source, lambda w: (w[-1], w[1])),
    "chain": (chain, lambda w: (w[-1], 2 ** (DEPTH - 1) * w[0])),
    "dropped layer": (from_a_dropped_layer, same),
    "one draw": (from_one_draw, same),
    "scratch": (through_a_scratch_tensor, same),
    "unless on meta": (unless_on_meta, same),
}


@pytest.mark.parametrize("name", RELATIONS)
def test_a_relation_holds_across_slices_in_any_order_of_filling(name):
    relate, sides = RELATIONS[name]
    built = build(stack(relate))
    assert torch.equal(*sides(built))
    assert all(0.05 < weight.std() < 8 for weight in built)
    assert not torch.equal(built[3], built[4])
    assert all(map(torch.equal, built, build(stack(relate), backwards=True)))
    assert not any(map(torch.equal, built, build(stack(relate), seed=1)))


def remake_on_first_device(layers):
    layers[-1] = nn.Linear(WIDTH, WIDTH, device=layers[0].weight.device)


MOVES = {
    "one layer": lambda m: m[-1].to(m[0].weight.device),
    "all layers": lambda m: m.to(m[2].weight.device, m[2].weight.dtype),
    "like a tensor": lambda m: m[-1].to(m[0].weight),
    "data": lambda m: setattr(m[-1].weight, "data", m[-1].weight.data.type_as(m[0].weight)),
    "made there": remake_on_first_device,
}


@pytest.mark.parametrize("name", MOVES)
def test_a_weight_that_moves_to_the_device_of_another_keeps_its_initialisation(name):
    built = build(stack(MOVES[name]))
    for weight in built:  # uniform within 1 / sqrt(16)
        assert 0.24 < weight.abs().max() <= 0.25
        assert weight.std() == pytest.approx(0.25 / 3**0.5, rel=0.15)
    assert len({weight[0, 0].item() for weight in built}) == DEPTH
    assert all(map(torch.equal, built, build(stack(MOVES[name]), backwards=True)))


@pytest.mark.parametrize(
    ("relate", "most"),
    [
        (lambda m: [layer.load_state_dict(m[0].state_dict()) for layer in m[1:]], 2),
        (MOVES["all layers"], 1),
    ],
)
def test_only_a_slice_and_its_sources_are_ever_real(relate, most):
    real = []

    def counting(layers):
        relate(layers)
        real.append(sum(layer.weight.untyped_storage().device == CPU for layer in layers))

    build(stack(counting))
    assert max(real) == most


def test_unrelated_weights_are_the_first_draws_from_the_seed_of_their_slice():
    for index, weight in enumerate(build(stack(lambda m: m[1].bias.copy_(m[1].weight[0])), seed=3)):
        weights.seed_everything(3, index)
        assert torch.equal(weight, nn.Linear(WIDTH, WIDTH).weight)


def test_a_source_that_differs_from_pass_to_pass_is_refused():
    def unseeded(layers):
        layers[0].weight.fill_(int.from_bytes(os.urandom(3)))
        layers[-1].weight.copy_(layers[0].weight)

    with pytest.raises(ModelFault, match=r"computed from 0\.weight"):
        build(stack(unseeded))


def test_a_weight_without_values_is_named():
    with pytest.raises(ModelFault, match=r"leaves 5\.weight on the meta device"):
        build(stack(lambda m: assign(m[-1], torch.empty(WIDTH, WIDTH, device="meta"))))
