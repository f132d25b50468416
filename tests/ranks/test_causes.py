"""A failure names its cause, and the key that it names helps."""

from pathlib import Path

import pytest
from awkward_models import awkward
from ranks_pool import TINY

from distbench.benchmark import benchmark
from distbench.config.compose import load_config
from distbench.guard.job import Job, first_record
from distbench.parallel.strategy import CAN_REDUCE_UNUSED

FIND_UNUSED = "parallel.find_unused_parameters=true"
HELPS_FSDP = FIND_UNUSED if CAN_REDUCE_UNUSED else "parallel=ddp"
EAGER = "compile=none"


def run_to_the_end(ranks, overrides, folder):
    config = load_config([*TINY, *overrides])
    job = Job(first_record(config, overrides, ranks.world_size), Path(folder), ranks.rank)
    try:
        benchmark(config, ranks, job)
    except Exception as error:
        job.result.status, job.result.error = job.explain(error)
    return job.close()


@pytest.fixture
def run(pair, tmp_path):
    """The result of a run, in which all ranks must fail alike if one does."""
    return lambda *overrides, pool=pair: pool.call(run_to_the_end, overrides, str(tmp_path))[0]


@pytest.mark.parametrize("config", [{}, {"second": 48}, {"start": 4}])
def test_ranks_that_use_different_parameters_are_named_without_the_accuracy_check(run, config):
    result = run(*awkward("experts", **config), EAGER, "accuracy=false", "steps=4")
    assert result.status == "eager_fail_to_run"
    assert "the ranks use different parameters" in result.error.message
    assert ".left.0.bias" in result.error.message.partition("only rank 1")[0]
    assert ".right.0.bias" in result.error.message.partition("only rank 1")[2]
    assert HELPS_FSDP in result.error.message


def test_the_key_gives_such_ranks_right_gradients(run):
    assert run(*awkward("experts", second=48), EAGER, HELPS_FSDP).status == "pass"


@pytest.mark.parametrize("task", ["train", "infer"])
def test_ranks_that_run_different_units_are_named(run, task):
    model = (*awkward("experts"), EAGER, f"task={task}")
    message = run(*model, "model.wrap=[Expert]").error.message
    assert "rank 0 gathers layers.0.left while rank 1 gathers layers.0.right" in message
    assert "model.wrap=root" in message
    assert run(*model, "model.wrap=root", *([HELPS_FSDP] if task == "train" else [])).status == "pass"


def test_ranks_that_generate_through_different_units_are_named(run):
    model = ("model=custom", "model.build=awkward_models.llama_with_an_early_exit", "model.kind=causal_lm")
    message = run(*model, "size=full", "seq_len=8", "task=generate", EAGER).error.message
    assert "rank 0 gathers model.layers.1 while rank 1 has finished forward" in message


def test_ddp_finds_parameters_that_one_rank_leaves_out_in_a_later_step(run):
    assert run(*awkward("experts", start=3, lopsided=True), EAGER, "parallel=ddp").status == "pass"


def test_ddp_names_a_key_of_distbench_when_they_are_left_out_after_its_probe(run):
    model = (*awkward("experts", start=17), EAGER, "parallel=ddp", "steps=16", "accuracy=false")
    for more in ((), ("grad_accum=2",)):  # found after the step, and by torch in the next micro-step
        assert run(*model, *more, "steps=8" if more else "steps=16").error.message.endswith(FIND_UNUSED)
    assert run(*model, FIND_UNUSED).status == "unchecked"


def test_a_crash_names_the_in_place_write_to_a_view(run):
    model = (*awkward("writes_to_views"), EAGER)
    assert run(*model, "model.wrap=root").status == "pass"
    result = run(*model)
    assert result.status == "eager_fail_to_run"
    assert "writes in place to a view that layers.0 returned" in result.error.message
    assert "model.wrap=root" in result.error.message


def test_a_failed_verdict_names_the_in_place_write_to_a_view(run):
    result = run(*awkward("loses_gradients_to_a_view"), EAGER)
    assert result.status == "fail_accuracy"
    assert "writes in place to a view that layers.0 returned" in result.accuracy.notes[-1]


def test_a_harmless_write_to_a_view_is_not_mentioned(run):
    result = run(*awkward("writes_to_views", needs_weights=False), EAGER)
    assert result.status == "pass"
    assert "view" not in " ".join([*result.notes, *result.accuracy.notes])


def test_a_graph_break_in_a_checkpoint_is_named(run):
    model = (*awkward("prints"), "compile=eager", "accuracy=false")
    result = run(*model, "checkpointing=full")
    assert result.status == "invalid"
    for part in ("the graph breaks in act", "awkward_models.py:", "`print`", "use checkpointing=none"):
        assert part in result.error.message
    assert run(*model, "checkpointing=none").status == "unchecked"


def test_a_router_loss_compiles_once_under_checkpointing(run):
    loss = ("model.config.output_router_logits=true", "model.config.router_aux_loss_coef=1.0")
    result = run("model=mixtral", *loss, "checkpointing=full", "accuracy=only")
    assert (result.status, result.compile.graphs, result.compile.graph_breaks) == ("pass", 1, 0)


@pytest.mark.parametrize(
    ("batch", "when"), [("ragged_batch", "on every step"), ("late_ragged_batch", "inside a timed step")]
)
def test_ragged_batches_are_told_of_dynamic_shapes(run, batch, when):
    model = (*awkward("plain", batch), "compile=eager", "accuracy=false", "steps=4")
    message = run(*model).error.message
    assert when in message
    assert "size mismatch at index 1" in message
    assert "compile.dynamic=true" in message
    assert run(*model, "compile.dynamic=true").status == "unchecked"
