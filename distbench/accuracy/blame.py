"""Finds what makes the eager arm wrong, by taking one setting away at a time."""

from dataclasses import replace

from distbench.accuracy.reference import Trial, fits
from distbench.accuracy.tolerance import failures, kind_of
from distbench.accuracy.trial import Harness, Yardstick, judge_trial
from distbench.config import SHARDED, ParallelConfig
from distbench.results.record import Stage
from distbench.runtime.attempts import Setback
from distbench.workload import Workload


def blame_eager(trial: Trial, failed: set[str], yardstick: Yardstick, harness: Harness) -> tuple[Stage, str]:
    """Returns the stage at fault, and a sentence that names the key with which the arm passes."""
    workload = trial.workload
    config, levers = workload.config, workload.tuning.levers

    def passes(other: Workload) -> bool:
        other_trial = replace(trial, workload=other)
        try:
            if not fits(other_trial):
                return False
            judged = judge_trial(other_trial, ["eager"], yardstick, harness).judged
        except Setback:
            return False
        return not any(harness.ranks.gather(any(failures(each.findings) for each in judged)))

    def without(*dropped: str) -> Workload:
        kept = tuple(lever for lever in levers if lever not in dropped)
        return replace(workload, tuning=replace(workload.tuning, levers=kept))

    if levers and passes(without(*levers)):
        lever = next((lever for lever in levers if len(levers) > 1 and passes(without(lever))), None)
        return "recipe", f"the eager arm passes with {f'tuned.{lever}=false' if lever else 'recipe=stock'}"
    if config.checkpointing != "none" and passes(
        replace(workload, config=replace(config, checkpointing="none"))
    ):
        return "checkpointing", "the eager arm passes with checkpointing=none"
    if config.parallel.name != "none":
        name = "ddp" if config.parallel.name in SHARDED else "fsdp"
        other = replace(config, parallel=ParallelConfig(name))  # type: ignore[arg-type]
        if passes(replace(workload, config=other, mesh_shape=(harness.ranks.world_size,))):
            return "sharding", f"the eager arm passes with parallel={name}"
    if all(kind_of(name) == "updated" for name in failed):
        return "optimizer", f"the gradients are right, and the update of optimizer={config.optimizer} is not"
    return "step", "the eager arm differs from the plain model under another strategy too"
