"""Finds what makes an arm wrong, by taking one setting away at a time."""

from collections.abc import Iterator
from dataclasses import replace

from distbench.accuracy.reference import Trial, fits
from distbench.accuracy.tolerance import failures, kind_of
from distbench.accuracy.trial import Yardstick, judge_trial
from distbench.config.schema import Config, ParallelConfig
from distbench.measure.steps import Harness
from distbench.parallel.mesh import CONTEXT, TENSOR
from distbench.parallel.split import Split
from distbench.parallel.strategy import make_strategy
from distbench.results.record import Stage
from distbench.runtime.attempts import Setback
from distbench.workload.workload import Workload


def blame(
    trial: Trial, arm: str, failed: set[str], yardstick: Yardstick, harness: Harness
) -> tuple[Stage, list[str]]:
    """Returns the stage at fault, and a sentence that names the key with which the arm passes."""
    workload = trial.workload
    config, levers = workload.config, workload.recipe.levers

    def passes(other: Workload) -> bool:
        other_trial = replace(trial, workload=other)
        try:
            if not fits(other_trial):
                return False
            judged = judge_trial(other_trial, [arm], yardstick, harness).judged
        except Setback:
            return False
        return not any(harness.ranks.gather(any(failures(each.readings) for each in judged)))

    def without(*dropped: str) -> Workload:
        kept = tuple(lever for lever in levers if lever not in dropped)
        return replace(workload, recipe=replace(workload.recipe, levers=kept))

    def verdict(stage: Stage, key: str) -> tuple[Stage, list[str]]:
        return stage if arm == "eager" else "compiling", [f"the {arm} arm passes with {key}"]

    if levers and passes(without(*levers)):
        lever = next((lever for lever in levers if passes(without(lever))), None)
        return verdict("recipe", f"tuned.{lever}=false" if lever and len(levers) > 1 else "recipe=stock")
    for transform in workload.transforms:
        others = [other for other in workload.transforms if other is not transform]
        if transform.off and passes(replace(workload, transforms=others)):
            return verdict(transform.stage, transform.off)
    for key, split in _lesser_splits(workload.split):
        if passes(replace(workload, split=split)):
            return verdict("sharding", key)
    if arm == "compiled":
        return "compiling", []
    if config.parallel.traits.communicates and not config.parallel.degrees:
        name = "ddp" if workload.strategy.shards else "fsdp"
        if passes(replace(workload, strategy=make_strategy(ParallelConfig(name), harness.ranks))):
            return verdict("sharding", f"parallel={name}")
    if all(kind_of(name) == "norm" for name in failed):
        return "optimizer", ["the gradients are right, and their clipping by max_grad_norm is not"]
    if all(kind_of(name) == "updated" for name in failed):
        return "optimizer", [
            f"the gradients are right, and the update of optimizer={config.optimizer} is not"
        ]
    return "step", ["no other strategy, recipe or checkpointing that could be tried mends the eager arm"]


def _lesser_splits(split: Split) -> Iterator[tuple[str, Split]]:
    """The mesh stays, and with it the batches. The ranks of an axis that is left out all do the same."""
    if split.sequence:
        yield "parallel.sequence=false", replace(split, sequence=False)
    for axis in split.axes:
        axes = tuple(other for other in split.axes if other != axis)
        head = split.head if {TENSOR, CONTEXT} & set(axes) else None
        yield (
            f"parallel.{axis}=1",
            replace(split, axes=axes, head=head, sequence=split.sequence and axis != TENSOR),
        )


def advice_on_compiling(config: Config) -> str:
    keep_out = "model.eager_methods=[Class.method] keeps a suspect method out of the graphs"
    if config.compile.name in ("eager", "aot_eager"):
        return keep_out
    return f"compile=aot_eager tells a fault of the back end from one of tracing, and {keep_out}"
