"""Parameters that never run, and the notes on FLOPs, in results and in plans."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from custom_models import WIDTH, Layer, Net
from ranks_pool import TINY, custom, live, run_benchmark
from test_plan import H100, plan
from torch import nn

from distbench import cli
from distbench.measure.idle import Reads

QUICK = ("compile=none", "accuracy=false", "steps=1")
LINEAR = WIDTH * WIDTH + WIDTH


class Spare(Layer):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(3))


class Mixed(Net):
    """A part of each kind that looks idle and is not, and some that are."""

    def __init__(self, depth=2):
        super().__init__(Spare, depth)
        self.tower = nn.Sequential(Layer(), Layer()).requires_grad_(False)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.borrowed = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.tied = nn.Linear(WIDTH, WIDTH, bias=False)
        self.tied.weight = self.heads[0].weight

    def forward(self, x):
        x = x.to(self.heads[1].weight.dtype).type_as(self.heads[1].bias)
        return super().forward(F.linear(self.heads[0](x), self.borrowed.weight))


class Routed(Layer):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def act(self, x):
        x = self.branches[int(x.abs().sum() < 0)](self.experts[0](x))
        return self.second(x) if torch.distributed.get_rank() else self.first(x)


def routed():
    return Net(Routed, depth=1)


def one_odd_block(depth):
    model = Net(Spare, depth)
    model.layers[-1].act = lambda x, last=model.layers[-1]: x * last.spare.sum()
    return model


def own(build):
    return (*custom("plain"), f"model.build=test_idle.{build}")


def mixed_idle(depth=2):
    return 3 * LINEAR + 3 * depth, [*(f"layers.{index}.spare" for index in range(depth)), "tower", "heads.1"]


@pytest.mark.parametrize(
    "keys",
    [
        "parallel=fsdp checkpointing=full",
        "parallel=fsdp task=infer precision=bf16",
        "parallel=hsdp accuracy=only",
        "parallel=ddp precision=amp",
        "parallel=none task=infer",
        "parallel=fsdp1 task=infer",
        "parallel=fsdp1 parallel.reshard_after_forward=false grad_accum=2",
    ],
)
def test_idle_parameters_are_named(pair, keys):
    result = pair.benchmark(*own("Mixed"), *QUICK, *keys.split())
    assert (result.model.idle_parameters, result.model.idle_modules) == mixed_idle()
    share = mixed_idle()[0] / result.model.parameters
    assert "tower, heads.1, layers.0.spare and layers.1.spare never run" in result.notes[-1]
    assert f"3,174 parameters ({share:.1%} of all)" in result.notes[-1]


def test_what_a_router_or_another_rank_may_choose_is_not_idle(pair):
    result = pair.benchmark(*own("routed"), *QUICK, "parallel=ddp")
    assert (result.model.idle_parameters, result.model.idle_modules, result.notes) == (0, [], [])


def unwatched(ranks, overrides):
    with mock.patch("distbench.benchmark.naming_idle_parameters", lambda *_: nullcontext()):
        return run_benchmark(ranks, overrides)


def test_watching_changes_no_figure(pair):
    keys = ["model=gpt2", "accuracy=false"]
    watched, plain = pair.benchmark(*keys), pair.call(unwatched, [*TINY, *keys])[0]
    assert (watched.model.idle_parameters, plain.model.idle_parameters) == (0, None)
    assert watched.compile.graphs == plain.compile.graphs
    for name, arm in watched.arms().items():
        assert arm.losses == plain.arms()[name].losses
        assert arm.peak_memory_bytes == pytest.approx(plain.arms()[name].peak_memory_bytes, rel=0.005)


def hooks_before_and_after(ranks):
    with live(ranks, own("Mixed")) as (model, workload):

        def hooks():
            return [(len(part._forward_pre_hooks), len(part._forward_hooks)) for part in model.modules()]

        before = hooks()
        with Reads(model, workload).watching():
            model(**workload.step_batches(0, ranks.rank)[0])
        return before, hooks()


def test_no_hook_is_left(pair):
    before, after = pair.call(hooks_before_and_after)[0]
    assert before == after


@pytest.mark.parametrize(("depth", "keys"), [(2, "parallel=ddp"), (12, "task=infer")])
def test_plan_names_idle_parameters(depth, keys):
    found = plan(f"{' '.join(own('Mixed'))} model.config.depth={depth} model.wrap=Spare {keys}")
    assert (found.idle_parameters, found.idle_modules) == mixed_idle(depth)


def test_plan_sees_what_only_a_deep_block_reads():
    found = plan(f"{' '.join(own('one_odd_block'))} model.config.depth=10")
    assert found.idle_modules == [f"layers.{index}.spare" for index in range(9)]


SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 256, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def saved(folder, model_type, **settings):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    return ("model=hf", "size=full", f"model.hub={folder}", "batch_size=2", "seq_len=16")


@pytest.mark.parametrize("task", ["train", "generate"])
def test_vision_tower_is_named_in_the_result_and_the_plan(pair, tmp_path, capsys, task):
    vision = SIZES | {"image_size": 16, "patch_size": 4}
    keys = saved(tmp_path, "gemma3", text_config=TEXT, vision_config=vision, mm_tokens_per_image=4)
    keys += (f"task={task}", *["generate.max_new_tokens=3"] * (task == "generate"))
    result = pair.benchmark(*keys, *QUICK)
    assert result.model.idle_modules == ["model.vision_tower", "model.multi_modal_projector"]
    assert cli.main(["plan", *keys, "hardware=h100", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["idle_modules"] == result.model.idle_modules
    assert planned["idle_parameters"] == result.model.idle_parameters
    assert cli.main(["plan", *keys, "hardware=h100"]) == 0
    assert "model.vision_tower and model.multi_modal_projector never run" in capsys.readouterr().out


def llama4(folder, top_k=1):
    experts = {"num_local_experts": 16, "num_experts_per_tok": top_k, "attention_chunk_size": 8}
    return saved(folder, "llama4_text", **TEXT | experts)


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1"])
def test_result_notes_dense_experts_and_windows(pair, tmp_path, parallel):
    def flops(experts, keys):
        layer = 3 * 64 * 64 + (1 + experts) * 3 * 64 * 64 + 16 * 64 + 2 * 64 * keys
        return 6 * 64 * (2 * layer + 64 * 256)

    result = pair.benchmark(*llama4(tmp_path), *QUICK, f"parallel={parallel}")
    assert result.eager.flops_per_step == flops(1, 16)
    assert f"executes {flops(16, 16):,} FLOPs" in result.notes[-2]
    assert f"a window of 8 needs {flops(1, 8):,} FLOPs" in result.notes[-1]


def test_plan_times_all_the_experts_that_run(tmp_path):
    keys = [" ".join((*llama4(tmp_path / str(k), k), "batch_size=4096")) for k in (1, 16)]
    one, all_ = (plan(each, H100, 1).eager.step_ms for each in keys)
    assert one == pytest.approx(all_, rel=0.02)
