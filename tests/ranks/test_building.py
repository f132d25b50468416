"""Meta initialisation and sharding, including the faults that other tools have had there."""

from unittest import mock

import pytest
import torch
import transformers
from ranks_pool import custom, live
from torch.distributed.tensor import DTensor

from distbench.config.compose import load_config
from distbench.models import weights
from distbench.parallel.strategy import local
from distbench.workload.digests import find_digests
from distbench.workload.tasks import make_task


def whole(model):
    return {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().float().numpy().copy()
        for name, p in model.named_parameters()
    }


def weights_in_many_slices(ranks, overrides):
    with mock.patch.object(weights, "SLICE_ELEMENTS", 33_000), live(ranks, overrides) as (model, _):
        return whole(model)


def test_a_slice_of_a_very_large_model_is_bounded():
    layers = torch.nn.ParameterList(torch.empty(2**31, device="meta") for _ in range(320))  # 687B in all
    for number, parameter in enumerate(layers):
        setattr(parameter, weights._ORDER, number)
    assert weights._slices(layers) == {number: number // 2 for number in range(320)}


@pytest.mark.parametrize("model", ["llama", "t5", "nanogpt"])
def test_one_seed_gives_the_same_weights_whatever_the_ranks_and_units(pair, single, model):
    sharded = pair.call(weights_in_many_slices, [f"model={model}"])[1]
    alone = single.call(weights_in_many_slices, [f"model={model}", "parallel=none", "model.wrap=root"])[0]
    other_seed = single.call(weights_in_many_slices, [f"model={model}", "seed=1"])[0]
    assert sharded.keys() == alone.keys()
    matrices = [name for name, value in alone.items() if value.ndim == 2]
    assert all((sharded[name] == alone[name]).all() for name in alone)
    assert not any((other_seed[name] == alone[name]).all() for name in matrices)
    # No two halves, of one matrix or of two, are alike.
    starts = [float(alone[name][row, 0] / alone[name][row, 1]) for name in matrices for row in (0, -1)]
    assert len(set(starts)) == len(starts)


def test_each_library_keeps_its_own_initialisation(single):
    t5 = single.call(weights_in_many_slices, ["model=t5"])[0]
    attention = "encoder.block.1.layer.0.SelfAttention"
    assert t5[f"{attention}.q.weight"].std() == pytest.approx((64 * 16) ** -0.5, rel=0.05)
    assert t5[f"{attention}.k.weight"].std() == pytest.approx(64**-0.5, rel=0.05)
    assert (single.call(weights_in_many_slices, custom("plain"))[0]["scale"] == 0.5).all()


def rope_of(ranks, overrides):
    with live(ranks, overrides) as (model, _):
        [frequencies] = [value for name, value in model.named_buffers() if name.endswith(".inv_freq")]
        return frequencies.dtype, frequencies.tolist()


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1", "ddp"])
def test_rope_frequencies_are_real_and_stay_fp32(pair, parallel):
    config = transformers.LlamaConfig(**load_config(["size=tiny"]).model.config)
    normal = transformers.LlamaForCausalLM(config).model.rotary_emb.inv_freq.tolist()
    assert pair.call(rope_of, ["precision=bf16", f"parallel={parallel}"]) == [(torch.float32, normal)] * 2


def tied_rows_after_a_step(ranks):
    with live(ranks, ["model=gpt2", "optimizer=sgd", "learning_rate=1"]) as (model, workload):
        before = whole(model)["transformer.wte.weight"]
        make_task(model, workload).step(workload.step_batches(0))
        changed = (whole(model)["transformer.wte.weight"] != before).any(axis=1)
        return (
            model.lm_head.weight is model.transformer.wte.weight,
            len(local(model.lm_head.weight)),
            changed.sum(),
        )


def test_tied_odd_vocabulary_stays_tied_and_every_row_updates(pair):
    assert pair.call(tied_rows_after_a_step) == [(True, 256, 511), (True, 255, 511)]


def unchanged_when_a_forward_comes_first(ranks, overrides):
    with live(ranks, overrides) as (model, workload):
        batches = workload.step_batches(0)
        before = whole(model)
        with torch.no_grad():
            model(**batches[0])
        make_task(model, workload).step(batches)
        return [name for name, value in whole(model).items() if (value == before[name]).all()]


@pytest.mark.parametrize(
    "overrides", [["parallel=fsdp"], ["parallel=ddp", "precision=bf16", "learning_rate=0.01"]]
)
def test_every_parameter_changes_even_if_a_forward_pass_precedes_the_optimizer(pair, overrides):
    assert pair.call(unchanged_when_a_forward_comes_first, overrides) == [[], []]


def test_layerdrop_is_switched_off_and_recorded(pair):
    result = pair.benchmark("model=bart", "model.config.encoder_layerdrop=0.5", "compile=none", "steps=6")
    assert result.status == "pass"
    assert any(change.startswith("encoder_layerdrop 0.5 -> 0") for change in result.model.changes)


def cache_in_training(ranks):
    with live(ranks, ["checkpointing=full", "model.config.use_cache=true"]) as (model, workload):
        return model(**workload.step_batches(0)[0]).past_key_values


def test_kv_cache_is_off_in_training(pair):
    assert pair.call(cache_in_training) == [None, None]


@pytest.mark.parametrize(
    ("build", "units", "note"),
    [
        ("returns_an_object", 3, None),
        ("with_unused_and_frozen", 3, "unused never runs"),
        ("cloned_layers", 3, "built the whole model"),
        ("without_blocks", 1, "compiled whole"),
    ],
)
def test_users_own_module(pair, build, units, note):
    result = pair.benchmark(*custom(build), "compile=eager")
    assert (result.status, result.sharding.units) == ("pass", units)
    assert note in " ".join(result.notes) if note else not result.notes


def test_a_run_stores_its_digests(single):
    keys = ("model=nanogpt", f"data={__file__}")
    result = single.benchmark(*keys, "compile=none", "steps=1", "accuracy=false")
    assert result.digests == find_digests(load_config(keys)) != {}
