"""recipe=tuned: the same mathematics, and each lever has its effect."""

import math
import os
import platform
import resource
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from hub_models import SMALL, hub
from paths import CHECKOUT
from ranks_pool import TINY, RanksPool, live
from test_matrix import BLOCK, EAGER_ONLY, PARAMETERS
from torch import nn

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.config.schema import LEVERS
from distbench.measure.counting import OpCounter
from distbench.measure.memory import allocations
from distbench.measure.profile import quiet_profiler
from distbench.measure.trace import operator_part
from distbench.recipe import shared_memory, window
from distbench.recipe.early_updates import EarlyUpdates
from distbench.runtime.resources import keeping_freed_memory
from distbench.transforms import chunked_loss
from distbench.workload.assemble import build_model
from distbench.workload.prepare import prepare
from distbench.workload.tasks import make_task

TUNED = "recipe=tuned"
TABLE = 512 * 64  # the tiny Llama's embedding, or head
CAPPED = {"num_key_value_heads": 1, "head_dim": 16, "final_logit_softcapping": 0.2}  # so low that it matters
BALANCED = {"num_key_value_heads": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def only(*levers):
    return (TUNED, "tuned.others=false", *(f"tuned.{lever}=true" for lever in levers))


def test_every_lever_with_inductor_does_the_stock_work(pair):
    shape = ("batch_size=5", "seq_len=60")  # two chunks
    stock = pair.benchmark(*shape, *EAGER_ONLY)
    tuned = pair.benchmark(*shape, TUNED, "compile=inductor", "profile=true")
    assert (tuned.status, tuned.config["recipe"]) == ("pass", "tuned")
    assert set(LEVERS) - set(tuned.levers) == {"labelled_only", "padded_head", "keep_gathered"}
    assert (stock.levers, tuned.accuracy.scope, tuned.compile.graph_breaks) == ([], "full", 0)
    assert tuned.compiled.flops_per_step == tuned.eager.flops_per_step == stock.eager.flops_per_step
    assert tuned.compiled.tokens_per_step == stock.eager.tokens_per_step == 600
    assert tuned.quality.first_loss == pytest.approx(stock.quality.first_loss, rel=1e-6)
    assert tuned.compiled.profile.collective_bytes["reduce_scatter"] == 4 * PARAMETERS


@pytest.mark.parametrize(
    "overrides",
    [
        "model=t5 checkpointing=selective precision=bf16 compile=eager accuracy=only",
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
    ("model_type", "settings", "keys"),
    [
        ("phi", {}, "compile=none"),  # its head has a bias
        ("gemma2", CAPPED, "compile=aot_eager"),
        ("gemma2", CAPPED | {"num_key_value_heads": 2}, "compile=none parallel.tensor=2"),
        ("cohere", {"logit_scale": 0.3}, "compile=none"),
        ("mixtral", BALANCED, "compile=aot_eager checkpointing=full"),
        ("mixtral", BALANCED, "compile=none parallel.context=2"),
    ],
)
def test_hub_model_is_chunked_whatever_it_adds_to_the_cross_entropy(
    pair, tmp_path, model_type, settings, keys
):
    transformers.AutoConfig.for_model(model_type, **SMALL, intermediate_size=64, **settings).save_pretrained(
        tmp_path
    )
    tuned = pair.benchmark(*hub(tmp_path, TUNED, "accuracy=only", *keys.split()))
    assert (tuned.status, tuned.levers[0]) == ("pass", "chunked_loss")
    stock = pair.benchmark(*hub(tmp_path, *keys.split(), "compile=none", "accuracy=false", "steps=1"))
    assert tuned.quality.first_loss == pytest.approx(stock.quality.first_loss, rel=1e-6)


@pytest.mark.parametrize(
    ("lever", "keys"),
    [
        ("labelled_only", f"data={CHECKOUT / 'examples/chat.jsonl'} packing=pad seq_len=256 batch_size=3"),
        ("optimizer_in_backward", "model=albert"),  # whose one block runs twice
        ("optimizer_in_backward", "model=t5 optimizer=sgd learning_rate=0.1"),
        (
            "keep_gathered",
            "grad_accum=3 parallel.reshard_after_forward=false parallel.sync_micro_steps=false",
        ),
        ("direct_collectives", "model.config.vocab_size=509 lora.rank=3"),  # uneven shards, of two dtypes
    ],
)
def test_training_takes_the_stock_steps(pair, lever, keys):
    keys = ("compile=none", "steps=3", "learning_rate=0.003", "diagnose=false", *keys.split())
    stock, tuned = pair.train(*keys, "accuracy=false"), pair.train(*keys, TUNED)
    assert (tuned.status, lever in tuned.levers) == ("pass", True)
    assert tuned.eager.losses == pytest.approx(stock.eager.losses, rel=1e-4)
    assert tuned.quality.last_loss == pytest.approx(stock.quality.last_loss, rel=1e-4)
    assert tuned.eager.flops_per_step == stock.eager.flops_per_step


def _stepping_twice(ranks):
    from ranks_pool import run_benchmark

    during = EarlyUpdates.during

    @contextmanager
    def forgetful(self, keep_gradients=False):
        with during(self, keep_gradients):
            yield
        self._done.clear()

    with mock.patch.object(EarlyUpdates, "during", forgetful):
        return run_benchmark(ranks, [*TINY, TUNED, "compile=none", "accuracy=only"])


def test_the_check_judges_the_updates_that_backward_makes(pair):
    accuracy = pair.call(_stepping_twice)[0].accuracy
    assert accuracy.status == "fail_accuracy"
    assert accuracy.notes[-1] == "the eager arm passes with tuned.optimizer_in_backward=false"


def _rises(ranks, arm, keys, lever):
    """How far a step raises the memory with the lever and without it, and its calls of products."""
    found = []
    for value in ("true", "false"):
        config = load_config([*TINY, TUNED, *keys, f"tuned.{lever}={value}"])
        workload = prepare(config, ranks)
        with compiling(config.compile, blocks=4) as compiler, compiler.arm(arm):
            task = make_task(build_model(workload, compiler), workload)
            step = partial(task.step, workload.step_batches(0))
            step()
            with quiet_profiler() as profiler:
                step()
            dear = [each for each in profiler.events() if operator_part(each.name) != "elementwise"]
            found.append((allocations(step)[0], Counter(each.name for each in dear)))
    return found


@pytest.mark.parametrize(
    ("lever", "arm", "keys", "saved"),
    [
        # The outputs of two norms and the gated product, of the first block, while the second has its peak.
        ("recompute_pointwise", "compiled", "compile=inductor batch_size=5 seq_len=60", 300 * (2 * 64 + 176)),
        # At least half of the blocks' shards of the gradient.
        ("optimizer_in_backward", "eager", "seq_len=2 model.config.num_hidden_layers=8", 4 * BLOCK // 2),
        ("direct_collectives", "eager", "seq_len=2", BLOCK),
    ],
)
def test_lever_saves_memory_and_repeats_no_product(pair, lever, arm, keys, saved):
    (on, products), (off, stock_products) = pair.call(_rises, arm, keys.split(), lever)[0]
    assert off - on >= 4 * saved
    assert products == stock_products


def test_chunked_loss_never_holds_all_logits(single):
    shape = ("model.config.vocab_size=8000", "batch_size=16", "seq_len=128", "steps=1", *EAGER_ONLY)
    stock, tuned = (single.benchmark(*shape, *more).eager for more in ((), only("chunked_loss")))
    assert tuned.peak_memory_bytes < 4 * 8000 * 16 * 128 < stock.peak_memory_bytes / 3


def _step_facts(ranks, overrides):
    with live(ranks, overrides) as (model, workload):
        task, counter = make_task(model, workload), OpCounter()
        task.step(workload.step_batches(0), counter.watch)
        return counter.collective_bytes["all_gather"] // 4, bool(task.optimizer.defaults["fused"])


@pytest.mark.parametrize(
    ("overrides", "gathered_again", "fused"),
    [
        ((), 2 * BLOCK, False),
        (only("fused_optimizer"), 2 * BLOCK, True),
        (only("keep_last_block"), BLOCK, False),
        (only("end_units"), 2 * BLOCK + TABLE, False),
        (only("end_units", "chunked_loss", "shared_memory"), 2 * BLOCK, False),
        (only("end_units", "shared_memory", "direct_collectives"), 2 * BLOCK + TABLE, False),
        ((*only("keep_gathered"), "grad_accum=3", "parallel.reshard_after_forward=false"), 0, False),
    ],
)
def test_lever_acts_alone(pair, overrides, gathered_again, fused):
    assert pair.call(_step_facts, overrides) == 2 * [(PARAMETERS + gathered_again, fused)]


def _through_shared_memory(ranks, shapes, folder):
    with mock.patch.object(window, "FOLDER", folder):
        shared_memory.use_shared_memory(nn.Module(), ranks, None, None)
    size = ranks.world_size
    inputs = [
        [(torch.arange(math.prod(shape)) % 101.0 * (rank + 1)).view(shape).bfloat16() for shape in shapes]
        for rank in range(size)
    ]
    wholes = [torch.zeros(size, math.prod(shape), dtype=torch.bfloat16) for shape in shapes]
    shared_memory.all_gather(wholes, [each.flatten() for each in inputs[ranks.rank]])
    by_tensor = [torch.stack(each) for each in zip(*inputs, strict=True)]
    gathered = all(torch.equal(whole, each.flatten(1)) for whole, each in zip(wholes, by_tensor, strict=True))
    rows = [math.ceil(shape[0] / size) for shape in shapes]
    lengths = [count * math.prod(shape[1:]) for count, shape in zip(rows, shapes, strict=True)]
    own = torch.empty(sum(lengths))
    shared_memory.reduce_scatter(own, inputs[ranks.rank], own, True)
    means = [
        each.float().mean(0)[ranks.rank * n :][:n].flatten() for each, n in zip(by_tensor, rows, strict=True)
    ]
    return gathered, all(
        torch.equal(part[: len(mean)], mean) for part, mean in zip(own.split(lengths), means, strict=True)
    )


@pytest.mark.parametrize("shapes", [[(4,)], [(1,), (5, 3), (1001, 1031), (2, 7), (8, 2**16)]])
def test_shared_memory_collectives_on_4_ranks_leave_no_file(quartet, shapes):
    # A folder of its own, since the other half of the suite may be opening a window just now.
    with tempfile.TemporaryDirectory(dir=window.FOLDER) as folder:
        assert quartet.call(_through_shared_memory, shapes, folder) == 4 * [(True, True)]
        assert os.listdir(folder) == []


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
