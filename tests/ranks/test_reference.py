"""The reference shares no assumption with the run, and no part of the check costs the measurement."""

import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from ranks_pool import TINY, RanksPool, cpu_ranks, custom, live, run_benchmark
from stateful_models import odd, stateful

from distbench.accuracy import check, reference, timed, trial
from distbench.benchmark import benchmark
from distbench.config.compose import load_config
from distbench.guard.job import Job, first_record
from distbench.measure import quality
from distbench.runtime import attempts
from distbench.runtime.resources import has_glibc
from distbench.transforms import checkpointing
from distbench.workload.assemble import build_plain
from distbench.workload.prepare import prepare
from distbench.workload.tasks import make_task, train

CPU = torch.device("cpu")


def tagger(loss, *overrides):
    keys = (f"model.config.loss='{loss}'", "grad_accum=3", "compile=none", "steps=1", *overrides)
    return stateful("tagger", *keys, batch="stateful_models.uneven_labels")


def loss_of_all_rows_as_one_batch(overrides):
    workloads = [prepare(load_config([*TINY, *overrides]), cpu_ranks(2, rank)) for rank in (0, 1)]
    batches = [batch for workload in workloads for batch in workload.step_batches(0)]
    counts = [int((batch["labels"] >= 0).sum()) for batch in batches]
    assert min(counts) == 0 < len(set(counts)) - 2
    joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return build_plain(workloads[0], CPU, lambda value: value)(**joined)["loss"].item()


@pytest.mark.parametrize(
    ("loss", "parallel"), [("mean", "fsdp"), ("shifted", "ddp"), ("shifted by hand", "fsdp1")]
)
def test_every_labelled_token_weighs_the_same(pair, loss, parallel):
    overrides = tagger(loss, f"parallel={parallel}", "seed=3")
    result = pair.benchmark(*overrides)
    assert result.status == "pass"
    assert result.quality.first_loss == pytest.approx(loss_of_all_rows_as_one_batch(overrides), rel=1e-6)


@pytest.mark.parametrize(("memory", "depth"), [("6MiB", 4), ("3500KiB", 2)])
def test_a_twin_has_each_kind_of_layer_or_says_that_it_has_not(pair, memory, depth):
    layers = ("model.config.num_hidden_layers=12", "model.config.first_k_dense_replace=3", "seq_len=4")
    keys = ("model=deepseek_v3", "compile=none", "accuracy=only", f"reference_memory={memory}")
    accuracy = pair.benchmark(*keys, *layers).accuracy
    assert (accuracy.status, accuracy.scope) == ("pass", "reduced")
    assert f"{depth} layer(s) a stack" in accuracy.notes[0]
    assert ("some kinds of layer against fp64: it takes 4 to have each" in accuracy.not_checked) == (
        depth < 4
    )


def labelling_found(ranks, loss):
    with live(ranks, tagger(loss)) as (model, workload):
        return quality.probe_labelling(model, workload, mock.Mock(arm=lambda name: nullcontext()))


def test_a_summed_loss_is_not_weighted_again(pair):
    assert pair.call(labelling_found, "sum") == [None, None]
    assert pair.benchmark(*tagger("sum")).status == "pass"


def with_mean_of_means(ranks):
    def equal_shares(batches, labelling, dp_size):
        return weigh(batches, labelling, dp_size)[0], torch.full([len(batches)], 1 / len(batches))

    weigh = train.weigh
    with mock.patch.object(train, "weigh", equal_shares):
        return run_benchmark(ranks, [*TINY, *tagger("mean", "accuracy=only")])


def test_the_reference_counts_tokens_by_itself(pair):
    assert pair.call(with_mean_of_means)[0].status == "fail_accuracy"


def imaginary_parts_over_a_step(ranks):
    with live(ranks, odd("complex64", "parallel=ddp")) as (model, workload):
        weight = model.module.layers[0].odd
        before = weight.imag.clone()
        make_task(model, workload).step(workload.step_batches(0))
        return (weight.imag - before).abs().max().item()


def test_complex_weights_stay_complex(pair):
    assert pair.call(imaginary_parts_over_a_step)[0] == pytest.approx(1e-4, rel=0.05)  # one step of Adam
    result = pair.benchmark(*odd("complex64", "parallel=ddp"))
    assert (result.status, result.model.changes, result.accuracy.baseline_error < 1e-6) == ("pass", [], True)


def test_integer_weights_are_kept(pair):
    result = pair.benchmark(*odd("int8", "precision=bf16"))
    assert (result.status, result.model.changes) == ("pass", [])


def with_lax_checkpointing(ranks):
    with mock.patch.object(checkpointing, "_MOST_BUFFER_ELEMENTS", 0):
        keys = stateful("batch_norm", "checkpointing=full", "compile=none", "accuracy=only")
        return run_benchmark(ranks, [*TINY, *keys])


def test_an_eager_fault_is_traced_to_its_key(pair):
    accuracy = pair.call(with_lax_checkpointing)[0].accuracy
    assert (accuracy.stage, accuracy.notes[-1]) == (
        "checkpointing",
        "the eager arm passes with checkpointing=none",
    )
    assert "norm." in accuracy.worst.tensor


STAGES = {
    "timed": (timed, "observe"),
    "reference": (reference, "run_reference"),
    "randomness": (reference, "find_randomness"),
    "baseline": (reference, "run_baseline"),
    "arms": (trial, "judge_update"),
    "quality": (quality, "evaluate"),
}


def running_out(stage, only_rank=None):
    """The first call of that stage runs out of memory."""
    module, name = STAGES[stage]
    real, calls = getattr(module, name), []

    def once(*arguments):
        calls.append(name)
        if len(calls) == 1 and only_rank in (None, torch.distributed.get_rank()):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments)

    return mock.patch.object(module, name, once)


def with_too_little_memory(ranks, stage, only_rank, *overrides, keeps_memory=False):
    """Unless it `keeps_memory`, the check begins with the plain full trial, as on a GPU."""
    with running_out(stage, only_rank), mock.patch.object(check, "has_glibc", lambda: keeps_memory):
        return run_benchmark(
            ranks, [*TINY, *custom("plain"), "model.config.depth=3", "compile=eager", *overrides]
        )


@pytest.mark.parametrize(
    ("stage", "only_rank"), [("reference", 1), ("randomness", 0), ("baseline", 1), ("arms", None)]
)
def test_each_stage_falls_to_a_twin(pair, stage, only_rank):
    result = pair.call(with_too_little_memory, stage, only_rank)[0]
    assert (result.status, result.accuracy.scope, len(result.compiled.samples_ms)) == ("pass", "reduced", 2)


@pytest.mark.skipif(not has_glibc(), reason="needs glibc")
def test_a_check_that_runs_out_while_it_keeps_memory_tries_the_full_size_again(pair):
    result = pair.call(partial(with_too_little_memory, keeps_memory=True), "baseline", 1)[0]
    plain = pair.call(with_too_little_memory, "quality", 2)[0]  # no such rank, so nothing fails
    quick = pair.call(partial(with_too_little_memory, keeps_memory=True), "quality", 2)[0]
    assert (result.status, result.accuracy.scope) == ("pass", "full")
    assert result.accuracy == quick.accuracy == plain.accuracy


def test_a_twin_alone_is_no_pass(pair):
    result = pair.call(with_too_little_memory, "timed", None, "reference_memory=60KiB")[0]
    assert (result.status, result.accuracy.scope, len(result.compiled.samples_ms)) == (
        "unchecked",
        "reduced",
        2,
    )
    assert "the timed graphs against eager: memory ran out" in result.accuracy.not_checked


def stranded(ranks):
    """Rank 0 runs out of memory while rank 1 waits for it in a collective."""
    config = load_config([*TINY, *custom("plain"), "compile=eager"])
    job = Job(first_record(config, [], 2), Path(), rank=1)
    with running_out("timed", 0), mock.patch.object(attempts, "PEER_WAIT_S", 0.5):
        if ranks.rank == 1:
            return threading.Thread(target=benchmark, args=(config, ranks, job), daemon=True).start()
        with pytest.raises(attempts.Stranded) as raised:
            benchmark(config, ranks, job)
    status, failure = job.explain(raised.value)
    return status, failure.message, len(job.result.compiled.samples_ms)


def test_a_rank_that_runs_out_alone_ends_the_run_unchecked_and_does_not_hang():
    with RanksPool(2) as doomed:
        assert doomed.call(stranded)[0] == ("unchecked", "Stranded: memory ran out on rank 0 alone", 2)


def test_quality_that_does_not_fit_or_fails_costs_nothing_else(pair):
    result = pair.call(with_too_little_memory, "quality", None, "task=infer")[0]
    assert (result.status, result.notes) == ("pass", ["quality.last_loss is unknown: memory ran out"])
    result = pair.benchmark(*stateful("trains_only", "compile=none"))
    assert (result.status, result.quality.first_loss, len(result.eager.samples_ms)) == ("pass", None, 2)
    assert "no inference mode" in result.notes[0]


def quality_and_most_rows(ranks, most_logits):
    with live(ranks, ["task=infer", "batch_size=5"]) as (model, workload):
        rows = []
        model.register_forward_hook(lambda _, __, output: rows.append(len(output.logits)))
        with mock.patch.object(quality, "MOST_LOGITS", most_logits):
            return *quality.evaluate(model, workload, mock.Mock(arm=lambda name: nullcontext())), max(rows)


def test_quality_of_inference_takes_a_few_rows_at_a_time(pair):
    whole, split = (pair.call(quality_and_most_rows, most)[0] for most in (2**28, 2 * 32 * 512))
    assert (whole[2], split[2], split[:2]) == (5, 2, pytest.approx(whole[:2], rel=1e-6))
