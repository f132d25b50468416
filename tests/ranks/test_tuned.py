"""recipe=tuned: the same mathematics, and each lever has its effect."""

import os
import platform
import resource
from unittest import mock

import pytest
import torch
import transformers
from hub_models import SMALL, hub
from ranks_pool import TINY, RanksPool, live
from test_matrix import BLOCK, EAGER_ONLY, PARAMETERS
from torch import nn

from distbench.config.schema import LEVERS
from distbench.measure.counting import OpCounter
from distbench.recipe import chunked_loss, shared_memory
from distbench.runtime.resources import keeping_freed_memory
from distbench.workload.tasks import make_task

TUNED = "recipe=tuned"
TABLE = 512 * 64  # the tiny Llama's embedding, or head


def only(*levers):
    return (TUNED, "tuned.others=false", *(f"tuned.{lever}=true" for lever in levers))


def test_every_lever_with_inductor_does_the_stock_work(pair):
    shape = ("batch_size=5", "seq_len=60")  # two chunks
    stock = pair.benchmark(*shape, *EAGER_ONLY)
    tuned = pair.benchmark(*shape, TUNED, "compile=inductor", "profile=true")
    assert (tuned.status, tuned.config["recipe"], tuned.levers) == ("pass", "tuned", list(LEVERS))
    assert (stock.levers, tuned.accuracy.scope, tuned.compile.graph_breaks) == ([], "full", 0)
    assert tuned.compiled.flops_per_step == tuned.eager.flops_per_step == stock.eager.flops_per_step
    assert tuned.compiled.tokens_per_step == stock.eager.tokens_per_step == 600
    assert tuned.quality.first_loss == pytest.approx(stock.quality.first_loss, rel=1e-6)
    assert tuned.compiled.profile.collective_bytes["reduce_scatter"] == 4 * PARAMETERS


@pytest.mark.parametrize(
    "overrides",
    [
        "model=t5 checkpointing=selective precision=bf16 compile=eager",
        "model=nanogpt precision=amp grad_accum=2 parallel.sync_micro_steps=false",
        "model=llama parallel=fsdp1 optimizer=sgd",
        "model=nanogpt parallel=ddp compile.scope=model",
        "model=llama compile.dynamic=true model.wrap=size compile=eager",
    ],
)
def test_chunked_loss_passes_against_the_stock_reference(pair, overrides):
    result = pair.benchmark(TUNED, *overrides.split())
    assert (result.status, result.levers[:2]) == ("pass", ["chunked_loss", "compiled_loss"])


def test_fp16_keeps_its_own_loss(pair):
    result = pair.benchmark(TUNED, "precision=fp16", "compile=none")
    assert (result.status, result.levers[0]) == ("pass", "fused_optimizer")


def _with_wrong_loss(ranks):
    from ranks_pool import run_benchmark

    def unshifted(labels, _shifted):
        return labels

    with mock.patch.object(chunked_loss, "targets_of", unshifted):
        return run_benchmark(ranks, [*TINY, TUNED, "compile=none", "accuracy=only"])


def test_the_reference_is_not_tuned(pair):
    result = pair.call(_with_wrong_loss)[0]
    assert (result.status, result.accuracy.stage) == ("fail_accuracy", "recipe")
    assert result.accuracy.notes[-1] == "the eager arm passes with tuned.chunked_loss=false"


@pytest.mark.parametrize(
    ("model_type", "settings", "chunked"),
    [
        ("phi", {"intermediate_size": 64}, True),  # its head has a bias
        ("gemma2", {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}, False),  # caps logits
    ],
)
def test_hub_model_is_chunked_where_its_head_allows(pair, tmp_path, model_type, settings, chunked):
    transformers.AutoConfig.for_model(model_type, **SMALL, **settings).save_pretrained(tmp_path)
    result = pair.benchmark(*hub(tmp_path, TUNED, "compile=none", "accuracy=only"))
    assert (result.status, "chunked_loss" in result.levers) == ("pass", chunked)
    assert any("chunked_loss is off" in note for note in result.notes) != chunked
    assert any("capped or scaled" in note for note in result.notes) != chunked


def test_chunked_loss_never_holds_all_logits(pair):
    shape = ("model.config.vocab_size=8000", "batch_size=16", "seq_len=128", "steps=1", *EAGER_ONLY)
    stock, tuned = (pair.benchmark(*shape, *more).eager for more in ((), only("chunked_loss")))
    assert tuned.peak_memory_bytes < 4 * 8000 * 16 * 128 < stock.peak_memory_bytes / 3


def _step_facts(ranks, overrides):
    with live(ranks, overrides) as (model, workload):
        task, counter = make_task(model, workload), OpCounter()
        task.step(workload.step_batches(0, ranks.rank), counter.watch)
        return counter.collective_bytes["all_gather"] // 4, bool(task.optimizer.defaults["fused"])


@pytest.mark.parametrize(
    ("overrides", "gathered_again", "fused"),
    [
        ((), 2 * BLOCK, False),
        (only("fused_optimizer"), 2 * BLOCK, True),
        (only("keep_last_block"), BLOCK, False),
        (only("end_units"), 2 * BLOCK + TABLE, False),
        (only("end_units", "chunked_loss", "shared_memory"), 2 * BLOCK, False),
    ],
)
def test_lever_acts_alone(pair, overrides, gathered_again, fused):
    assert pair.call(_step_facts, overrides) == 2 * [(PARAMETERS + gathered_again, fused)]


def _through_shared_memory(ranks, length):
    shared_memory.use_shared_memory(nn.Module(), ranks)
    inputs = [
        torch.arange(ranks.world_size * length) % 1001.0 * (rank + 1) for rank in range(ranks.world_size)
    ]
    whole, own = torch.zeros(ranks.world_size, length), torch.empty(length)
    whole[ranks.rank] = inputs[ranks.rank][:length]
    shared_memory._all_gather(whole.view(-1))
    shared_memory._reduce_scatter(own, inputs[ranks.rank], True)
    return (
        torch.equal(whole, torch.stack(inputs)[:, :length]),
        torch.equal(own, torch.stack(inputs).mean(0).view(-1, length)[ranks.rank]),
    )


@pytest.mark.parametrize("length", [1, shared_memory.WINDOW_BYTES // 4 + 3])
def test_shared_memory_collectives_on_4_ranks_leave_no_file(quartet, length):
    before = set(os.listdir(shared_memory.FOLDER))
    assert quartet.call(_through_shared_memory, length) == 4 * [(True, True)]
    assert not [name for name in set(os.listdir(shared_memory.FOLDER)) - before if "distbench" in name]


def test_hsdp(quartet):
    result = quartet.benchmark(TUNED, "model=nanogpt", "parallel=hsdp", "compile=none", "accuracy=only")
    assert result.status == "pass"
    assert result.levers == ["chunked_loss", "fused_optimizer", "keep_last_block", "keep_memory"]


def _page_faults(_ranks):
    def of_second_block():
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            bytes(bytearray(b"1") * 2**26)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with keeping_freed_memory():
        kept = of_second_block()
    return kept, of_second_block()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_kept_memory_is_used_again_until_the_run_ends():
    with RanksPool(1) as fresh:  # a used heap has holes that hold the block with no fault at all
        [(kept, afterwards)] = fresh.call(_page_faults)
    assert 10 * kept < afterwards
