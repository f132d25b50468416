"""A run that is not what its label says is `invalid`."""

import os
from unittest import mock

import pytest
from ranks_pool import TINY, custom, run_benchmark

QUICK = ("compile=eager", "accuracy=false")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*custom("never_compiled"), "model.wrap=[Opaque]"), "no compiled code ran"),
        ((*custom("never_compiled"), "model.wrap=[Layer,Opaque]"), "layers.2 fell back to eager"),
        (custom("past_the_recompile_limit"), "recompile limit"),
        ((*custom("recompiling"), "model.config.every=1"), "recompiles on every step"),
        (custom("diverging"), "loss is not finite"),
    ],
)
def test_untrue_label(pair, overrides, message):
    result = pair.benchmark(*overrides, *QUICK)
    assert (result.status, result.speedup) == ("invalid", None)
    assert message in result.error.message


def test_recompile_inside_the_timed_window(pair):
    result = pair.benchmark(*custom("recompiling"), "model.config.every=12", "steps=10", *QUICK)
    assert (result.status, result.compile.recompiles, result.speedup) == ("invalid", 1, None)
    assert 0 < len(result.eager.samples_ms) < 10


def with_dynamo_disabled(ranks):
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        return run_benchmark(ranks, [*TINY, "model=toy", *QUICK])


def test_dynamo_switched_off_from_outside(pair):
    assert pair.call(with_dynamo_disabled)[0].status == "invalid"


def test_graph_breaks_are_counted_with_their_reason(pair):
    result = pair.benchmark(*custom("with_graph_break"), *QUICK)
    assert (result.compile.graphs, result.compile.graph_breaks) == (2, 1)
    assert "graph_break()" in next(iter(result.compile.graph_break_reasons))
