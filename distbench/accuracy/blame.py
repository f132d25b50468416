"""Finds what makes an arm wrong, by taking one setting away at a time."""

from dataclasses import replace

from distbench.accuracy.reference import Trial, fits
from distbench.accuracy.tolerance import failures, kind_of
from distbench.accuracy.trial import Harness, Yardstick, judge_trial
from distbench.config.schema import SHARDED, Config, ParallelConfig
from distbench.results.record import Stage
from distbench.runtime.attempts import Setback
from distbench.workload.prepare import Workload


def blame(
    trial: Trial, arm: str, failed: set[str], yardstick: Yardstick, harness: Harness
) -> tuple[Stage, list[str]]:
    """Returns the stage at fault, and a sentence that names the key with which the arm passes."""
    workload = trial.workload
    config, levers = workload.config, workload.tuning.levers

    def passes(other: Workload) -> bool:
        other_trial = replace(trial, workload=other)
        try:
            if not fits(other_trial):
                return False
            judged = judge_trial(other_trial, [arm], yardstick, harness).judged
        except Setback:
            return False
        return not any(harness.ranks.gather(any(failures(each.findings) for each in judged)))

    def without(*dropped: str) -> Workload:
        kept = tuple(lever for lever in levers if lever not in dropped)
        return replace(workload, tuning=replace(workload.tuning, levers=kept))

    def verdict(stage: Stage, key: str) -> tuple[Stage, list[str]]:
        return stage if arm == "eager" else "compiling", [f"the {arm} arm passes with {key}"]

    if levers and passes(without(*levers)):
        lever = next((lever for lever in levers if passes(without(lever))), None)
        return verdict("recipe", f"tuned.{lever}=false" if lever and len(levers) > 1 else "recipe=stock")
    if config.checkpointing != "none" and passes(
        replace(workload, config=replace(config, checkpointing="none"))
    ):
        return verdict("checkpointing", "checkpointing=none")
    if arm == "compiled":
        return "compiling", []
    if config.parallel.name != "none":
        name = "ddp" if config.parallel.name in SHARDED else "fsdp"
        other = replace(config, parallel=ParallelConfig(name))  # type: ignore[arg-type]
        if passes(replace(workload, config=other, mesh_shape=(harness.ranks.world_size,))):
            return verdict("sharding", f"parallel={name}")
    if all(kind_of(name) == "updated" for name in failed):
        return "optimizer", [
            f"the gradients are right, and the update of optimizer={config.optimizer} is not"
        ]
    return "step", ["no other strategy, recipe or checkpointing that could be tried mends the eager arm"]


def advice_on_compiling(config: Config) -> str:
    keep_out = "model.eager_methods=[Class.method] keeps a suspect method out of the graphs"
    if config.compile.name in ("eager", "aot_eager"):
        return keep_out
    return f"compile=aot_eager tells a fault of the back end from one of tracing, and {keep_out}"
