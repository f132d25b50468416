"""What recipe=tuned and each lever are worth: the compiled step without it, against that with all levers.

python benchmarks/levers.py [--rounds 16] [--without LEVER,...] [WORKLOAD ...]

All models live in the same two processes. `again` is a second model with all levers: it shows the noise.
"""

import argparse
from functools import partial

from contest import MORE_WORKLOADS, RANKS, WORKLOADS
from in_ranks import cpu_ranks, make_stepper, step_cost
from paired import Cost, alternate, median_ms, ratios

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.config.schema import LEVERS
from distbench.measure.flops import count_step
from distbench.measure.memory import allocations
from distbench.measure.steps import Stepper
from distbench.recipe.apply import tuned_process
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import keeping_freed_memory

_FREE_MEMORY = ("recipe", "keep_memory")  # that lever acts on the whole process, so these take turns apart


def second_step(stepper: Stepper) -> Cost:
    """The first grows the heap, which was trimmed when memory stopped being kept."""
    with tuned_process(stepper.workload.recipe):
        step_cost(stepper)
        return step_cost(stepper)


def compare(workload: list[str], without: list[str], rounds: int, ranks: Ranks) -> None:
    def say(label: str, stepper: Stepper, times: str) -> None:
        rise = max(ranks.gather(allocations(partial(step_cost, stepper))[0]))
        sent = sum(count_step(stepper, stepper.workload.config.seq_len).traffic.values())
        if ranks.rank == 0:
            print(f"  {label}: {times}; takes {rise / 2**20:.0f} MiB, sends {sent / 2**20:.0f}", flush=True)

    tuned = [*workload, "recipe=tuned"]
    with compiling(load_config(tuned).compile, blocks=4 * len(LEVERS)) as compiler:
        steppers = {"all": make_stepper(tuned, ranks, compiler)}
        keys = {lever: [*tuned, f"tuned.{lever}=false"] for lever in steppers["all"].workload.recipe.levers}
        keys |= {"again": tuned, "recipe": workload}
        steppers |= {name: make_stepper(keys[name], ranks, compiler) for name in without if name in keys}
        steps = {name: partial(step_cost, stepper) for name, stepper in steppers.items()}
        alternate(steps, 2)
        if apart := [name for name in _FREE_MEMORY if steps.pop(name, None)]:
            samples = alternate(
                {name: partial(second_step, steppers[name]) for name in ("all", *apart)}, rounds
            )
            for name in apart:
                say(f"without {name}", steppers[name], ratios(samples[name], samples["all"]))
        if len(steps) > 1:
            with keeping_freed_memory():
                alternate(steps, 1)
                samples = alternate(steps, rounds)
        say("all", steppers["all"], f"{median_ms(samples['all']):,.0f} ms")
        for name in list(steps)[1:]:
            label = name if name == "again" else f"without {name}"
            say(label, steppers[name], ratios(samples[name], samples["all"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--without", default=",".join(["recipe", "again", *LEVERS]))
    options = parser.parse_args()
    group = cpu_ranks(RANKS)
    for chosen in options.workloads:
        if group.rank == 0:
            print(chosen, flush=True)
        compare((WORKLOADS | MORE_WORKLOADS)[chosen], options.without.split(","), options.rounds, group)
