"""A strategy and a transform that the source has never heard of are timed, checked and blamed."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from ranks_pool import TINY

from distbench.benchmark import benchmark
from distbench.config.compose import load_config
from distbench.config.schema import ParallelConfig
from distbench.config.strategies import STRATEGIES, Traits
from distbench.parallel.strategy import Strategy
from distbench.results.progress import Progress
from distbench.results.record import ModelFacts, Result
from distbench.transforms.transform import Transform
from distbench.workload import prepare


class Bare(Progress):
    """All that a benchmark needs of its caller."""

    def __init__(self):
        self.result, self.folder = Result(config={}, model=ModelFacts("toy")), Path()


def run(ranks, strategy="fsdp"):
    config, caller = load_config([*TINY, "model=toy", "compile=none"]), Bare()
    benchmark(replace(config, parallel=ParallelConfig(strategy)), ranks, caller)
    return caller.result


def with_strategy(ranks, divisor):
    class ByHand(Strategy):
        def apply(self, model):
            def reduce(parameter):
                dist.all_reduce(parameter.grad, group=self.mesh.group("dp_replicate"))
                parameter.grad /= divisor

            for parameter in super().apply(model).parameters():
                parameter.register_post_accumulate_grad_hook(reduce)
            return model.module

        def label(self, model):
            return "by_hand", None

    sys.modules["distbench.parallel.by_hand"] = SimpleNamespace(STRATEGY=ByHand)
    with mock.patch.dict(STRATEGIES, by_hand=Traits()):
        return run(ranks, "by_hand")


def test_a_new_strategy_learns_as_the_others_do_and_is_blamed_if_it_does_not(pair):
    right, wrong = (pair.call(with_strategy, divisor)[0] for divisor in (2, 1))
    assert (right.status, right.sharding.strategy, right.sharding_ratio) == ("pass", "by_hand", 1)
    assert right.eager.losses == pytest.approx(pair.call(run)[0].eager.losses, rel=1e-6)
    assert (wrong.status, wrong.accuracy.stage) == ("fail_accuracy", "sharding")
    assert wrong.accuracy.notes[-1] == "the eager arm passes with parallel=fsdp"


def with_transform(ranks, roles):
    def halve_last_block(site):
        site.module.get_submodule(site.blocks[-1]).register_forward_hook(lambda _, __, output: output / 2)

    def choose(config, draft):
        return Transform(
            halve_last_block, roles, off="halve=false", changes=[f"{draft.blocks[-1]} is halved"]
        )

    with mock.patch.object(prepare, "ORDER", (*prepare.ORDER, choose)):
        return run(ranks)


def test_a_new_transform_reaches_the_models_that_it_is_marked_for(pair):
    everywhere = pair.call(with_transform, ("arms", "baseline", "reference"))[0]
    assert (everywhere.status, everywhere.model.changes) == ("pass", ["blocks.1 is halved"])
    assert everywhere.accuracy.baseline_error < 1e-5
    assert everywhere.quality.first_loss != pair.call(run)[0].quality.first_loss
    arms_alone = pair.call(with_transform, ("arms",))[0]
    assert arms_alone.status == "fail_accuracy"
    assert arms_alone.accuracy.notes[-1] == "the eager arm passes with halve=false"
