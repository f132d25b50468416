"""distbench.parallelize on real ranks, against the plain model in one process."""

import random
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from own_jobs import batch_of, stock_model, train_step
from ranks_pool import RanksPool
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor

import distbench
from distbench.errors import BadInput
from distbench.live import saving
from distbench.live.handle import handle_of

STEPS, MICRO_STEPS, MOST_NORM = 12, 2, 0.5


def sgd(model):
    """Unlike Adam, it shows a gradient that is off by a factor. Norms have a rate of their own."""
    groups = [[p for name, p in model.named_parameters() if ("norm" in name) == own] for own in (False, True)]
    return torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "lr": 0.1}], lr=0.3, momentum=0.5)


def whole_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def largest_gap(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def train_beside_the_plain_model(ranks, name, keys):
    plain = stock_model(name)
    model = distbench.parallelize(stock_model(name, seed=ranks.rank), "device=cpu", *keys)
    with torch.inference_mode():  # before the optimizer is made, which must still get the shards
        model(**batch_of(0, 0))
    (dp_rank, dp_size), optimizers = distbench.data_rank(model), [sgd(model), sgd(plain)]
    found = {"start": largest_gap(whole_state(model), plain.state_dict()), "losses": [], "norms": []}
    for step in range(STEPS):
        for micro in range(MICRO_STEPS):
            own = model(**batch_of(step + micro, dp_rank)).loss
            (own / MICRO_STEPS).backward()
            stock = [plain(**batch_of(step + micro, each)).loss for each in range(dp_size)]
            (sum(stock) / dp_size / MICRO_STEPS).backward()
        found["losses"].append((own.item(), stock[dp_rank].item()))
        norms = (
            distbench.clip_grad_norm(model, MOST_NORM),
            nn.utils.clip_grad_norm_(plain.parameters(), MOST_NORM),
        )
        found["norms"].append([norm.item() for norm in norms])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    batch = batch_of(1, dp_rank)
    with torch.no_grad():
        evaluated, wanted = model.eval()(**batch), plain.eval()(**batch)
        found["evaluation"] = (evaluated.loss.item(), wanted.loss.item())
        found["logits"] = (
            (model(batch["input_ids"]).logits - plain(batch["input_ids"]).logits).abs().max().item()
        )
    for each in (model, plain):  # a loss of the user's own making
        each.train()(input_ids=batch_of(0, 0)["input_ids"]).logits.square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    fresh = stock_model(name, seed=9)
    fresh.load_state_dict(whole_state(model))
    handle = handle_of(model)
    found |= {"end": largest_gap(fresh.state_dict(), plain.state_dict()), "levers": handle.levers}
    return found | {
        "graphs": handle.compiler.graphs,
        "axes": handle.workload.strategy.describe(handle.wrapper).axes,
    }


def check_against_plain(pool, name, keys):
    answers = pool.call(train_beside_the_plain_model, name, keys.split())
    for found in answers:
        assert found["start"] == 0
        for own, plain in [*found["losses"], *found["norms"], found["evaluation"]]:
            assert own == pytest.approx(plain, rel=1e-4)
        assert found["losses"][-1][0] < found["losses"][2][0] - 0.2
        assert found["logits"] < 1e-4 and found["end"] < 1e-4
    return answers[0]


def test_the_tuned_compiled_model_trains_evaluates_and_saves_as_the_plain_one(pair):
    found = check_against_plain(pair, "llama", "recipe=tuned checkpointing=selective compile=aot_eager")
    assert {"chunked_loss", "compiled_loss", "end_units", "shared_memory"} <= set(found["levers"])
    assert "fused_optimizer" not in found["levers"] and "optimizer_in_backward" not in found["levers"]
    assert found["graphs"] == 3  # a block with a mask and without, and the loss


@pytest.mark.parametrize(
    ("name", "keys", "axes"),
    [
        ("tied", "parallel=ddp recipe=tuned", {"dp_replicate": 2}),
        ("llama", "parallel=fsdp1 checkpointing=full", {"dp_shard": 2}),
        ("three_experts", "recipe=tuned tuned.labelled_only=true", {"dp_shard": 2}),
        ("tied", "parallel.tensor=2", {"dp_shard": 1, "tensor": 2}),
        ("llama", "parallel.context=2 recipe=tuned", {"dp_shard": 1, "context": 2}),
        ("mixtral", "parallel.expert=2 recipe=tuned", {"dp_shard": 2, "expert": 2}),
    ],
)
def test_every_strategy_and_axis_does(pair, name, keys, axes):
    assert check_against_plain(pair, name, f"compile=none {keys}")["axes"] == axes


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", "parallel=hsdp parallel.replicate=2"),
        ("mixtral", "parallel.tensor=2 parallel.expert=2 recipe=tuned"),
    ],
)
def test_so_do_meshes_of_four(quartet, name, keys):
    check_against_plain(quartet, name, f"compile=none {keys}")


def save_and_resume(ranks, name, keys, folder):
    first, second = (
        distbench.parallelize(stock_model(name, seed), "device=cpu", "compile=none", *keys) for seed in (0, 1)
    )
    dcp.save(first.state_dict(), checkpoint_id=f"{folder}/shards")
    dcp.load(state := second.state_dict(), checkpoint_id=f"{folder}/shards")
    second.load_state_dict(state)
    gaps = [largest_gap(whole_state(second), stock_model(name).state_dict())]
    second.load_state_dict(stock_model(name, 2).state_dict())
    second.save_pretrained(f"{folder}/together")
    state = whole_state(second)
    if ranks.rank == 0:
        second.save_pretrained(f"{folder}/alone", state_dict=state)
    ranks.barrier()
    for way in ("together", "alone"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{way}")
        gaps.append(largest_gap(loaded.state_dict(), stock_model(name, 2).state_dict()))
    return gaps


@pytest.mark.parametrize(
    ("name", "keys"),
    [("tied", ["parallel.tensor=2"]), ("mixtral", ["parallel.expert=2"]), ("three_experts", [])],
)
def test_a_checkpoint_keeps_every_ranks_part(pair, tmp_path, name, keys):
    assert pair.call(save_and_resume, name, keys, str(tmp_path)) == [[0, 0, 0]] * 2


def save_on_rank_0_alone(ranks, folder):
    model = distbench.parallelize(stock_model(), "device=cpu", "compile=none")
    if ranks.rank == 0:
        with mock.patch.object(saving, "_ARRIVAL_S", 0.2), pytest.raises(BadInput) as caught:
            model.save_pretrained(folder)
        return str(caught.value)


def test_a_rank_that_saves_alone_is_told_so_and_does_not_hang(tmp_path):
    with RanksPool(2) as pool:  # whose group is of no use afterwards
        assert pool.call(save_on_rank_0_alone, tmp_path)[0].startswith("all ranks must call save_pretrained")


def step_in_backward(ranks):
    weights, most_gradients = [], []
    for early in (False, True):
        model = distbench.parallelize(stock_model(), "device=cpu", "compile=none", "recipe=tuned")
        optimizer = sgd(model)
        for step in range(3):
            with distbench.optimizer_in_backward(model, optimizer) if early else nullcontext():
                model(**batch_of(step, ranks.rank)).loss.backward()
                held = sum(p.grad is not None for p in model.parameters())
            if not early:
                optimizer.step()
                optimizer.zero_grad()
        weights.append(whole_state(model))
        most_gradients.append(held)
    return largest_gap(*weights), most_gradients


def test_the_optimizer_in_backward_moves_the_weights_alike_and_keeps_no_gradient(pair):
    assert pair.call(step_in_backward) == [(0, [21, 0])] * 2


def from_meta_and_generate(ranks):
    plain = stock_model()
    with torch.device("meta" if ranks.rank else "cpu"):
        model = stock_model()
    random.seed(5), torch.manual_seed(5)
    model = distbench.parallelize(
        model, "device=cpu", "compile=aot_eager", "recipe=tuned", "checkpointing=full"
    )
    drawn = random.random(), torch.rand(1).item()
    random.seed(5), torch.manual_seed(5)
    prompt = {"input_ids": batch_of(0, 0)["input_ids"], "max_new_tokens": 6, "min_new_tokens": 6}
    same_text = model.generate(**prompt).equal(plain.generate(**prompt))
    same_text &= all(isinstance(weight, DTensor) for weight in model.parameters())
    graphs = []
    for length in (16, 20, 24, 28):
        model(**batch_of(0, 0, length)).loss.backward()
        graphs.append(handle_of(model).compiler.graphs)
    by_items = [each(**batch_of(0, 0), num_items_in_batch=100).loss.item() for each in (model, plain)]
    return drawn == (random.random(), torch.rand(1).item()), same_text, graphs, by_items


def test_it_takes_rank_0s_weights_generates_and_compiles_only_once_more_for_other_lengths(pair):
    for kept_random_state, same_text, graphs, (own, plain) in pair.call(from_meta_and_generate):
        assert kept_random_state and same_text
        assert graphs == [2, 4, 4, 4]
        assert own == pytest.approx(plain, rel=1e-5) and own < 2


def train_other_models(ranks, kind):
    def build():
        torch.manual_seed(0)
        if kind == "module":
            blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
            return nn.Sequential(*blocks)
        if kind == "bart":  # without its labels, it would feed its decoder the encoder's tokens
            sizes = {
                "d_model": 16,
                "encoder_layers": 1,
                "decoder_layers": 1,
                "vocab_size": 256,
                "dropout": 0.0,
            }
            return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
        import peft

        return peft.get_peft_model(stock_model(), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))

    plain, losses, batch = build(), [], batch_of(0, 0) | {"labels": batch_of(1, 1)["labels"]}
    model = distbench.parallelize(build(), "device=cpu", "compile=none", "checkpointing=full", "recipe=tuned")
    for each in (model, plain):
        optimizer = torch.optim.AdamW([p for p in each.parameters() if p.requires_grad], lr=1e-2)
        for _ in range(5):
            loss = each(torch.ones(2, 8)).square().mean() if kind == "module" else each(**batch).loss
            loss.backward(), optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    if kind != "module":
        prompt = {"input_ids": batch["input_ids"], "max_new_tokens": 3, "min_new_tokens": 3}
        assert model.generate(**prompt).equal(plain.generate(**prompt))
    return losses, handle_of(model).levers


@pytest.mark.parametrize("kind", ["module", "peft", "bart"])
def test_a_plain_module_a_model_of_peft_and_an_encoder_with_a_decoder_train(pair, kind):
    (own, plain), levers = pair.call(train_other_models, kind)[0]
    assert own == pytest.approx(plain, rel=1e-4)
    assert ("chunked_loss" in levers) == (kind != "module")


def lose_little(ranks, keys):
    model, plain = distbench.parallelize(stock_model(), "device=cpu", "compile=none", *keys), stock_model()
    dtypes = []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    losses = [
        [train_step(each, optimizer, batch_of(0, 0)) for _ in range(4)]
        for each, optimizer in ((model, sgd(model)), (plain, sgd(plain)))
    ]
    return losses, set(dtypes), {p.dtype for p in model.parameters()}


@pytest.mark.parametrize("keys", [["precision=bf16"], ["precision=amp", "parallel=ddp"]])
def test_half_precision_computes_in_bf16_on_fp32_weights(pair, keys):
    (own, plain), computed, stored = pair.call(lose_little, keys)[0]
    assert own == pytest.approx(plain, rel=0.01) and own != plain
    assert (computed, stored) == ({torch.bfloat16}, {torch.float32})


def refusals(ranks):
    def refusal(action, *arguments):
        with pytest.raises(BadInput) as caught:
            action(*arguments)
        return str(caught.value)

    model, start = stock_model(), ("device=cpu", "compile=none")
    before = [id(p) for p in model.parameters()]
    found = [
        refusal(distbench.parallelize, model, *start, "model.wrap=[Nothing]"),
        refusal(distbench.parallelize, model, *start, "parallel=ddp", "precision=bf16"),
        refusal(distbench.parallelize, stock_model("tied" if ranks.rank else "llama"), *start),
        refusal(distbench.parallelize, stock_model().to("meta"), *start),
        refusal(distbench.data_rank, model),
    ]
    assert before == [id(p) for p in model.parameters()] and "forward" not in vars(model)
    model = distbench.parallelize(model, *start, "parallel.tensor=2")
    return [
        *found,
        refusal(distbench.parallelize, model),
        refusal(lambda: model(**batch_of(0, 0, length=15))),
        refusal(lambda: model(**batch_of(0, ranks.rank))),
        refusal(lambda: distbench.optimizer_in_backward(model, sgd(model)).__enter__()),
    ]


def test_what_cannot_work_is_refused_on_every_rank_and_harms_nothing(pair):
    first, second = pair.call(refusals)
    named = (
        *("unknown class in model.wrap", "use precision=amp", "ranks 0 and 1 have models with different"),
        *("rank 0 must have the weights", "has returned", "compiled already", "a multiple of 2"),
        *("must take the same batch", "needs parallel.tensor and expert at 1"),
    )
    assert (
        first == second and [text for text, said in zip(named, first, strict=True) if text not in said] == []
    )


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("batch_size=4", "batch_size belongs to the training loop"),
        ("grad_accum=2", "grad_accum belongs to the training loop"),
        ("max_grad_norm=1", "distbench.clip_grad_norm"),
        ("optimizer=sgd", "optimizer belongs to the training loop"),
        ("tuned.fused_optimizer=true", "give your optimizer fused=True"),
        ("tuned.optimizer_in_backward=true", "distbench.optimizer_in_backward(model, optimizer)"),
        ("parallel.sync_micro_steps=false", "set_requires_gradient_sync"),
        ("steps=3", "steps belongs to a benchmark's loop"),
        ("model=llama", "model says which model to build"),
        ("compile=onnx", "cannot train"),
        ("checkpointng=full", "Did you mean checkpointing?"),
        ("parallel.tensr=2", "Did you mean parallel.tensor?"),
        ("tuned", "is not KEY=VALUE"),
        (["recipe=tuned"], "each key as text of its own"),
    ],
)
def test_a_key_of_the_loop_is_refused_by_name(key, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        distbench.parallelize(nn.Linear(2, 2), key)
