"""LoRA and frozen weights: what trains, what it takes, and that the check sees a fault in it."""

import re
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
from hub_models import checkpoint, hub, llama4
from planning import plan
from ranks_pool import TINY, cpu_ranks, custom, live, run_benchmark
from torch import nn

from distbench.config.compose import load_config
from distbench.config.schema import LoraConfig
from distbench.errors import BadInput
from distbench.models import weights
from distbench.models.names import matching
from distbench.parallel.strategy import local
from distbench.transforms import compiling
from distbench.transforms.lora import find_targets
from distbench.transforms.transform import Transform
from distbench.workload import prepare as preparing
from distbench.workload.assemble import build_plain, make_skeleton

CPU = torch.device("cpu")
LORA = ("model=llama", "lora.rank=4")
BASE = 158_016
# The inputs and outputs of a tiny Llama's layers: q and o, k and v, and the three of the feed-forward.
WIDTHS = 2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 176)
ADAPTERS = 2 * 4 * WIDTHS


def prepared(*keys):
    return preparing.prepare(load_config([*TINY, *keys]), cpu_ranks(1))


def trained(*keys):
    module = make_skeleton(prepared(*keys), None)[0].module
    return [name for name, parameter in module.named_parameters() if parameter.requires_grad]


def adapted(*keys):
    return {name.partition(".lora_")[0] for name in trained(*keys)}


@pytest.mark.parametrize(
    ("keys", "shards"),
    [
        ("recipe=tuned checkpointing=full", 2),
        ("parallel=fsdp1 compile=none grad_accum=2", 2),
        ("parallel=hsdp compile=none checkpointing=selective", 1),
        ("parallel=ddp compile=none", 1),
    ],
)
def test_a_frozen_base_is_held_once_and_in_the_compute_precision(pair, keys, shards):
    result = pair.benchmark(*LORA, "precision=bf16", *keys.split())
    assert result.status == "pass"
    assert (result.model.parameters, result.model.trainable_parameters) == (BASE + ADAPTERS, ADAPTERS)
    held = {kind: shards * size for kind, size in result.eager.memory_breakdown.items()}
    # DDP keeps its adapters in bf16, and their masters with the optimizer.
    weight, state = (2, 12) if "ddp" in keys else (4, 8)
    assert held["parameters"] == 2 * BASE + weight * ADAPTERS
    at_once = ADAPTERS // 2 if "recipe=tuned" in keys else ADAPTERS  # one block's, stepped in backward
    assert (held["gradients"], held["optimizer"]) == (4 * at_once, state * ADAPTERS)
    if "recipe=tuned" in keys:
        assert {"chunked_loss", "compiled_loss", "fused_optimizer", "end_units"} <= set(result.levers)


def test_flops_leave_out_the_gradients_that_nothing_needs(single):
    keys = ("compile=none", "accuracy=false", "batch_size=2", "seq_len=16")
    blocks, head, attention = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 176), 64 * 512, 2 * 2 * 64 * 16
    # Nothing below the first block's q, k and v trains, so neither they nor their A pass a gradient on.
    first = 64 * (64 + 2 * 32) + 3 * 64 * 4
    needed = 2 * (blocks + head) + 3 * (ADAPTERS + attention) - first
    assert single.benchmark(*LORA, *keys).eager.flops_per_step == 2 * 32 * needed
    for recipe in ("stock", "tuned"):
        only_head = single.benchmark("model=llama", "model.freeze=model.*", f"recipe={recipe}", *keys)
        assert only_head.eager.flops_per_step == 2 * 32 * (blocks + attention + 2 * head)


class Magnified(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 1.05 * gradient


def with_fault(ranks, matrix, only_compiled, keys):
    def plant(site):
        layer = site.module.get_submodule(f"model.layers.1.mlp.up_proj.lora_{matrix}.default")

        def forward(x):
            wrong = torch.compiler.is_compiling() or not only_compiled
            return nn.functional.linear(x, Magnified.apply(layer.weight) if wrong else layer.weight)

        layer.forward = forward

    with mock.patch.object(preparing, "ORDER", (lambda *_: Transform(plant), compiling.choose)):
        return run_benchmark(ranks, [*TINY, *LORA, "steps=1", *keys])


@pytest.mark.parametrize("matrix", "AB")
@pytest.mark.parametrize("arm", ["eager", "compiled"])
def test_five_percent_in_the_gradient_of_either_matrix_fails(single, matrix, arm):
    keys = ["precision=bf16", "compile=none"] if arm == "eager" else ["compile=eager"]
    [result] = single.call(with_fault, matrix, arm == "compiled", keys)
    worst = result.accuracy.worst
    assert (result.status, result.accuracy.failed_tensors) == ("fail_accuracy", 1)
    assert worst.tensor == f"gradient of model.layers.1.mlp.up_proj.lora_{matrix}.default.weight"
    assert (worst.arm, worst.against) == (arm, "fp64")  # at the first step, where B = 0 would hide one in A


def test_the_adapted_model_is_pefts():
    keys = ("model=llama", "lora.rank=4", "lora.alpha=12")
    workload = prepared(*keys)
    ours = build_plain(workload, CPU, lambda value: value)
    stock = build_plain(prepared("model=llama"), CPU, lambda value: value)
    [batch] = workload.step_batches(0)
    before = stock(**batch).logits
    theirs = peft.get_peft_model(stock, peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    adapters = {name: value for name, value in ours.state_dict().items() if ".lora_" in name}
    assert not theirs.base_model.model.load_state_dict(adapters, strict=False).unexpected_keys
    assert theirs.get_nb_trainable_parameters() == (ADAPTERS, BASE + ADAPTERS)
    assert torch.equal(ours(**batch).logits, theirs(**batch).logits)
    assert 0.01 < (ours(**batch).logits - before).norm() / before.norm() < 0.5


def shards_of(ranks, keys, slice_elements=weights.SLICE_ELEMENTS):
    with mock.patch.object(weights, "SLICE_ELEMENTS", slice_elements), live(ranks, keys) as (model, _):
        return {name.replace(".base_layer", ""): local(p).tolist() for name, p in model.named_parameters()}


def test_a_base_that_is_built_in_slices_is_the_stock_one_and_b_starts_at_zero(pair):
    stock, ours = (pair.call(shards_of, keys, 5000)[1] for keys in (["model=llama"], LORA))
    assert {name: ours[name] for name in stock} == stock
    largest = {name: torch.tensor(ours[name]).abs().max() for name in ours.keys() - stock.keys()}
    assert all(size == 0 if "lora_B" in name else 0.06 < size <= 1 / 8 for name, size in largest.items())


def test_pretrained_weights_give_the_loss_of_transformers(pair, tmp_path):
    checkpoint(tmp_path, tie_word_embeddings=True)
    keys = hub(tmp_path, "model.pretrained=true", "compile=none", "lora.rank=2")
    result = pair.benchmark(*keys)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    workloads = [preparing.prepare(load_config([*TINY, *keys]), cpu_ranks(2, rank)) for rank in (0, 1)]
    losses = [model(**workload.step_batches(0)[0]).loss.item() for workload in workloads]
    assert result.status == "pass"
    assert result.quality.first_loss == pytest.approx(sum(losses) / 2, rel=1e-6)
    assert result.quality.last_loss != result.quality.first_loss


def test_stacked_experts_are_adapted_when_they_are_named(pair):
    result = pair.benchmark("model=mixtral", "lora.rank=2", "lora.targets=experts", "checkpointing=full")
    assert (result.status, result.compile.graph_breaks) == ("pass", 0)
    assert "on 4 layer(s): gate_up_proj, down_proj" in " ".join(result.model.changes)
    assert any("FLOPs and MFU count it" in note for note in result.notes)


def test_by_default_neither_experts_nor_routers_nor_the_head_are(tmp_path):
    assert {path.rpartition(".")[2] for path in adapted("model=mixtral", "lora.rank=2")} == {
        f"{letter}_proj" for letter in "qkvo"
    }
    assert any("lora.targets" in note for note in prepared("model=mixtral", "lora.rank=2").notes)
    keys = (*llama4(tmp_path), "lora.rank=2")  # whose router is an nn.Linear
    assert "model.layers.0.feed_forward.shared_expert.up_proj" in adapted(*keys)
    assert not any("router" in path for path in adapted(*keys, "lora.targets=all-linear"))
    assert adapted(*keys, "lora.targets=layers.0.*.router") == {"model.layers.0.feed_forward.router"}


def test_a_twin_trains_what_only_the_deep_layers_train(pair):
    keys = ("model.config.num_hidden_layers=4", "model.config.vocab_size=64", "seq_len=8", "compile=none")
    result = pair.benchmark(*LORA, *keys, "lora.targets=layers.3.mlp", "reference_memory=2MiB")
    assert (result.verdict, result.model.trainable_parameters) == ("pass (reduced check)", 3 * 4 * (64 + 176))
    assert "6 gradient(s)" in result.accuracy.checked[0]


def test_patterns_match_whole_parts():
    names = ["layers.1.mlp.up.weight", "layers.10.mlp.up.weight", "layers.1.norm.bias", "embed_tokens.weight"]
    assert matching("layers.1", names) == [names[0], names[2]]
    assert matching("*.mlp.*", names) == matching("up.weight", names) == names[:2]
    assert matching("embed*", names) == matching("embed_tokens.weight", names) == names[3:]
    assert matching("layers.[0-9].*bias", names) == [names[2]]
    assert matching("embed", names) == matching("(", names) == []


def test_freezing_by_name():
    assert trained("model=llama", "model.freeze=[embed_tokens,layers]") == [
        "model.norm.weight",
        "lm_head.weight",
    ]
    assert {path[:14] for path in adapted(*LORA, "model.freeze=layers.0")} == {"model.layers.1"}
    assert {name.split(".")[-3] for name in trained(*LORA, "model.freeze=lora_A")} == {"lora_B"}
    assert "transformer.wte.weight" not in trained("model=gpt2", "model.freeze=lm_head")
    assert any("are one weight" in note for note in prepared("model=gpt2", "model.freeze=lm_head").notes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("lora.rank=4 lora.targets=[q_proj,qproj]", "'qproj' matches no linear layer. Did you mean q_proj?"),
        ("lora.rank=4 lora.targets=embed_tokens", "model.layers.*.mlp.down_proj, lm_head"),
        ("model.freeze=[embedding]", "Choose from: model.embed_tokens.weight, model.layers.*.self_attn"),
        ("model.freeze=*", "no parameters to train, since model.freeze matches them all"),
        ("lora.rank=4 model.freeze=*", "LoRA freezes the base by itself"),
        ("model=mixtral lora.rank=4 lora.targets=experts lora.dropout=0.1", "lora.dropout cannot act"),
        ("lora.alpha=8", "lora.* needs lora.rank"),
        ("lora.rank=4 task=infer", "lora.rank needs task=train"),
        ("lora.rank=5000", "beyond the limit of 4,096"),
        ("lora.rank=4 lora.dropout=1", "lora.dropout=1"),
        ("max_grad_norm=-1", "max_grad_norm=-1"),
        ("max_grad_norm=true", "max_grad_norm="),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        prepared(*keys.split())


def test_a_model_is_not_adapted_twice():
    module = make_skeleton(prepared(*LORA), None)[0].module
    with pytest.raises(BadInput, match="has LoRA adapters already"):
        find_targets(module, [], LoraConfig(rank=4))


def test_a_missing_extra_gets_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BadInput, match=re.escape("pip install '.[lora]'")):
        prepared(*LORA)
    assert prepared("model=llama", "model.freeze=mlp").facts.trainable_parameters == BASE - 6 * 64 * 176


def test_a_users_own_frozen_weights_have_no_master_either(pair):
    result = pair.benchmark(*custom("plain"), "model.freeze=linear.weight", "precision=bf16", "compile=none")
    assert result.status == "pass"
    assert result.eager.memory_breakdown["parameters"] == (2 * 2 * 32 * 32 + 4 * 3 * 32) // 2


@pytest.mark.parametrize(
    "keys", ["lora.rank=4", "model.freeze=[layers.*1,layers.*3,layers.*5,layers.*7,layers.*9]"]
)
def test_a_deep_model_is_planned_as_if_every_block_ran(keys):
    deep = f"size=tiny model.config.num_hidden_layers=16 {keys}"
    short, whole = plan(deep), plan(deep, whole=True)
    assert short.memory_breakdown == pytest.approx(whole.memory_breakdown, abs=1024)  # the mesh's own tensors
    assert short.collective_bytes == whole.collective_bytes
    assert short.eager.step_ms == pytest.approx(whole.eager.step_ms)


def test_the_base_of_a_70b_takes_two_bytes_a_parameter():
    planned = plan("model=llama3_70b lora.rank=16 checkpointing=full")
    base, adapters = 70_553_706_496, 80 * 16 * (2 * 16384 + 2 * 9216 + 3 * 36864)
    assert (planned.parameters, planned.fits) == (base + adapters, True)
    assert 8 * planned.memory_breakdown["parameters"] == pytest.approx(2 * base + 4 * adapters, rel=1e-4)
    assert 8 * planned.memory_breakdown["optimizer"] == pytest.approx(8 * adapters, rel=1e-3)
    assert planned.collective_bytes["reduce_scatter"] == 4 * adapters
