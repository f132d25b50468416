"""Parameters that never run, and the notes on FLOPs, in results and in plans."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest
from hub_models import SIZES, TEXT_MODEL, llama4, saved
from idle_models import mixed_idle, own
from ranks_pool import TINY, live, run_benchmark

from distbench import cli
from distbench.measure.idle import Reads

QUICK = ("compile=none", "accuracy=false", "steps=1")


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


@pytest.mark.parametrize("task", ["train", "generate"])
def test_vision_tower_is_named_in_the_result_and_the_plan(pair, tmp_path, capsys, task):
    vision = SIZES | {"image_size": 16, "patch_size": 4}
    keys = saved(tmp_path, "gemma3", text_config=TEXT_MODEL, vision_config=vision, mm_tokens_per_image=4)
    keys += (f"task={task}", *["generate.max_new_tokens=3"] * (task == "generate"))
    result = pair.benchmark(*keys, *QUICK)
    assert result.model.idle_modules == ["model.vision_tower", "model.multi_modal_projector"]
    assert cli.main(["plan", *keys, "hardware=h100", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["idle_modules"] == result.model.idle_modules
    assert planned["idle_parameters"] == result.model.idle_parameters
    assert cli.main(["plan", *keys, "hardware=h100"]) == 0
    assert "model.vision_tower and model.multi_modal_projector never run" in capsys.readouterr().out


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1"])
def test_result_notes_dense_experts_and_windows(pair, tmp_path, parallel):
    def flops(experts, keys):
        layer = 3 * 64 * 64 + (1 + experts) * 3 * 64 * 64 + 16 * 64 + 2 * 64 * keys
        return 6 * 64 * (2 * layer + 64 * 256)

    result = pair.benchmark(*llama4(tmp_path), *QUICK, f"parallel={parallel}")
    assert result.eager.flops_per_step == flops(1, 16)
    assert f"executes {flops(16, 16):,} FLOPs" in result.notes[-2]
    assert f"a window of 8 needs {flops(1, 8):,} FLOPs" in result.notes[-1]
