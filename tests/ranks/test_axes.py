"""Tensor, context and expert parallelism against plain runs, in pairs with each other and with all else."""

from functools import cache
from unittest import mock

import pytest
import torch
from hub_models import EXPERTS, checkpoint, hub
from paths import CHECKOUT
from ranks_pool import RanksPool, live, run_for_losses

from distbench.accuracy import sketch
from distbench.accuracy.shards import whole_weights
from distbench.parallel import gradients
from distbench.workload.tasks import make_task

QUICK = ("compile=none", "diagnose=false", "steps=1")
# Large steps, so that the losses show a wrong gradient by themselves.
SGD = ("optimizer=sgd", "learning_rate=0.1")
BALANCING = ("model=mixtral", "model.config.output_router_logits=true", "model.config.vocab_size=509")
CHATS = (f"data={CHECKOUT / 'examples' / 'chat.jsonl'}", "packing=pack", "seq_len=256")


@pytest.fixture(scope="module")
def plain():
    """An unsplit run on that many ranks."""
    with RanksPool(1) as one, RanksPool(2) as two, RanksPool(4) as four:
        pools = {1: one, 2: two, 4: four}
        yield cache(lambda size, *keys: pools[size].train(*keys, "compile=none", "accuracy=false"))


def assert_alike(split, whole):
    assert (split.status, split.accuracy.scope) == ("pass", "full"), split.accuracy
    assert split.eager.tokens_per_step == whole.eager.tokens_per_step
    assert split.eager.flops_per_step == whole.eager.flops_per_step
    assert split.quality.first_loss == pytest.approx(whole.quality.first_loss, rel=1e-6)
    assert split.model.idle_parameters == 0
    if split.compiled is None:  # whose steps would also train the model
        assert split.quality.last_loss == pytest.approx(whole.quality.last_loss, rel=1e-5)
        assert split.quality.token_accuracy == whole.quality.token_accuracy
        assert split.eager.grad_norms == pytest.approx(whole.eager.grad_norms, rel=1e-4)


@pytest.mark.parametrize(
    ("degrees", "axes"),
    [
        ("tensor=2 context=2", {"dp_shard": 1, "context": 2, "tensor": 2}),
        ("tensor=2 expert=2", {"dp_shard": 2, "tensor": 2, "expert": 2}),
        ("context=2 expert=2", {"dp_shard": 2, "context": 2, "expert": 2}),
    ],
)
def test_two_axes_train_as_a_plain_run_does(quartet, plain, degrees, axes):
    keys = (*BALANCING, *QUICK, *SGD, "max_grad_norm=0.5", "grad_accum=2", "parallel.sync_micro_steps=false")
    result = quartet.train(*keys, *(f"parallel.{each}" for each in degrees.split()))
    whole = plain(axes["dp_shard"], *keys)
    assert_alike(result, whole)
    assert result.sharding.axes == axes
    assert result.sharding.sequence_parallel == result.sharding.loss_parallel == ("tensor" in axes)
    assert result.expert_load.busiest_expert == whole.expert_load.busiest_expert > 1
    assert result.sharding_ratio == pytest.approx(4, rel=0.01)


def test_three_axes_on_eight_ranks(plain):
    keys = (*BALANCING, *QUICK, *SGD, "max_grad_norm=0.5")
    with RanksPool(8) as octet:
        result = octet.train(*keys, "parallel.tensor=2", "parallel.context=2", "parallel.expert=2")
    assert_alike(result, plain(2, *keys))
    assert result.sharding.mesh == [2, 2, 2]
    assert set(result.sharding.axis_bytes) == {"dp_shard", "context", "tensor", "expert"}


@pytest.mark.parametrize(
    ("axis", "dp_size", "checkpointing"),
    [("tensor", 2, "selective"), ("context", 2, "full"), ("expert", 4, "full")],
)
def test_a_checkpointed_block_compiles_to_one_graph(quartet, plain, axis, dp_size, checkpointing):
    keys = ("model=qwen3_30b_a3b", *QUICK, "grad_accum=2")
    more = (f"parallel.{axis}=2", "compile=aot_eager", f"checkpointing={checkpointing}")
    result = quartet.train(*keys, *more)
    assert_alike(result, plain(dp_size, *keys))
    assert (result.compile.graphs, result.compile.graph_breaks) == (1, 0)


@pytest.mark.parametrize(("axis", "dp_size"), [("tensor", 2), ("context", 2), ("expert", 4)])
def test_each_axis_fine_tunes_under_hsdp(quartet, plain, tmp_path, axis, dp_size):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": axis == "tensor"}
    checkpoint(tmp_path, "mixtral", num_local_experts=4, **heads | EXPERTS)
    keys = hub(tmp_path, "model.pretrained=true", *QUICK, "lora.rank=4", "precision=bf16", "recipe=tuned")
    result = quartet.train(*keys, "parallel=hsdp", f"parallel.{axis}=2")
    whole = plain(dp_size, *keys, "tuned.shared_memory=false", "tuned.optimizer_in_backward=false")
    assert (result.status, result.sharding.strategy, result.levers) == ("pass", "hsdp", whole.levers)
    assert result.sharding.axes == {"dp_replicate": 2, "dp_shard": dp_size // 2, axis: 2}
    assert result.eager.flops_per_step == whole.eager.flops_per_step
    assert result.quality.first_loss == pytest.approx(whole.quality.first_loss, rel=2**-7)


def weights_of(ranks, keys):
    with live(ranks, keys) as (model, workload):
        return {name: each.tolist() for name, each in whole_weights(make_task(model, workload)).items()}


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize(("experts", "degrees"), [(6, "tensor=2 expert=2"), (6, "expert=2"), (3, "tensor=2")])
def test_splitting_changes_no_weight(quartet, single, tmp_path, pretrained, experts, degrees):
    checkpoint(tmp_path, "mixtral", num_local_experts=experts, num_key_value_heads=2, **EXPERTS)
    keys = hub(tmp_path, f"model.pretrained={pretrained}")
    found = quartet.call(weights_of, [*keys, *(f"parallel.{each}" for each in degrees.split())])
    assert found[0] == found[3] == single.call(weights_of, keys)[0]


def past_thresholds(ranks, keys):
    """Gradients then take several buckets, and a sketch several chunks."""
    with (
        mock.patch.object(gradients, "BUCKET_ELEMENTS", 100),
        mock.patch.object(sketch, "CHUNK_ELEMENTS", 2**13),
    ):
        return run_for_losses(ranks, keys)


@pytest.mark.parametrize("model", ["t5", "gpt2", "nanogpt", "gpt_oss_20b"])
def test_a_plan_from_yaml(quartet, plain, model):
    no_dropout = {"t5": ["dropout_rate"], "gpt2": ["attn_pdrop", "resid_pdrop", "embd_pdrop"]}.get(model, [])
    keys = (f"model={model}", *QUICK, *SGD, *(f"model.config.{key}=0.0" for key in no_dropout))
    result = quartet.call(past_thresholds, [*keys, "parallel.tensor=2"])[0]
    assert_alike(result, plain(2, *keys))
    assert result.sharding.sequence_parallel and result.sharding.loss_parallel


def test_a_plan_whose_layers_lie_in_different_modules(quartet):
    columns = ("attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense")
    styles = dict.fromkeys(columns, "colwise") | {
        "attention.output.dense": "rowwise",
        "output.dense": "rowwise",
    }
    plan = ",".join(f"bert.encoder.layer.*.{path}:{style}" for path, style in styles.items())
    result = quartet.train("model=bert", *QUICK, f"model.tensor_plan={{{plan}}}", "parallel.tensor=4")
    assert (result.status, result.sharding.sequence_parallel) == ("pass", True)


def test_a_plan_for_a_model_of_ones_own(quartet, plain):
    plan = "model.tensor_plan={blocks.*.up:colwise,blocks.*.down:rowwise}"
    result = quartet.train("model=toy", *QUICK, *SGD, plan, "parallel.tensor=4")
    assert_alike(result, plain(1, "model=toy", *QUICK, *SGD))
    # A block has 32 x 128 weights twice and 128 biases that are cut, and all else stays whole.
    assert result.sharding.local_parameters == result.model.parameters - 2 * (2 * 4096 + 128) * 3 // 4
    # Each block gathers and scatters, forward and backward. So does the stack's end, once.
    hidden, whole = 2 * 16 * 32 * 4, 4 * (2 * 1056 + 2 * 32)
    assert result.sharding.axis_bytes == {"tensor": (2 * 4 + 2) * hidden + whole}


@pytest.mark.parametrize(
    "keys",
    [
        ("model=gemma3_27b", "attention=eager", "model.config.attn_logit_softcapping=0.1"),
        ("model=gpt_oss_20b",),
        ("model=llama", *CHATS, "recipe=tuned", "tuned.shared_memory=false", "tuned.keep_memory=false"),
    ],
    ids=["windows and capped scores", "sinks", "packed"],
)
def test_context_over_more_ranks_than_key_heads(quartet, plain, keys):
    assert_alike(quartet.train(*keys, *QUICK, *SGD, "parallel.context=4"), plain(1, *keys, *QUICK, *SGD))


@pytest.mark.parametrize(
    ("keys", "strategy"),
    [(("task=infer",), "fsdp"), (("task=generate", "generate.max_new_tokens=3"), "none")],
)
def test_inference_under_tensor_parallelism(quartet, plain, keys, strategy):
    keys = ("model=llama", "model.config.vocab_size=509", *keys, *QUICK, f"parallel={strategy}")
    result, whole = quartet.train(*keys, "parallel.tensor=2"), plain(2, *keys)
    assert_alike(result, whole)
    assert result.accuracy.tokens_matching == (12 if strategy == "none" else None)


def test_forced_balance_is_even_and_labelled(quartet, plain):
    keys = ("model=mixtral", *QUICK, *SGD, "routing=balanced")
    result = quartet.train(*keys, "parallel.context=2", "parallel.expert=2")
    assert_alike(result, plain(2, *keys))
    load = result.expert_load
    assert (load.routing, load.busiest_expert, load.busiest_rank) == ("balanced", 1, 1)
    assert any("overrules the router" in note for note in result.notes)
    # In two layers, 32 tokens of 64 floats go to two experts and back, twice. The counts go out once.
    assert result.sharding.axis_bytes["expert"] == 2 * (4 * 32 * 2 * 64 * 4 + 4 * 8)


def to_two_experts(ranks, keys):
    def deal(experts, args):
        return args[0], torch.tensor([0, 1]).expand_as(args[1]).contiguous(), args[2]

    with mock.patch("distbench.transforms.routing._deal", deal):
        return run_for_losses(ranks, [*keys, "routing=balanced"])


def test_a_rank_whose_experts_get_no_token(quartet):
    keys = ["model=mixtral", *QUICK, "compile=aot_eager", "parallel.expert=4"]
    result = quartet.call(to_two_experts, keys)[0]
    assert (result.status, result.expert_load.busiest_expert, result.expert_load.busiest_rank) == (
        "pass",
        2,
        2,
    )


def test_fewer_experts_than_ranks_shard_evenly(quartet, plain):
    keys = ("model=mixtral", "model.config.num_local_experts=2", *QUICK, *SGD)
    result = quartet.train(*keys)
    assert result.status == "pass"
    assert result.eager.flops_per_step == 2 * plain(2, *keys).eager.flops_per_step
    routers = 2 * 2 * 64  # whose two rows lie on two ranks
    assert result.sharding.local_parameters == (result.model.parameters - routers) // 4 + routers // 2
