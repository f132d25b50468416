"""What each lever of recipe=tuned is worth: the compiled step without it, against that with all of them.

python benchmarks/levers.py [--rounds 16] [WORKLOAD ...]
"""

import argparse
from functools import partial

from contest import RANKS, WORKLOADS, alternate, ratio
from in_ranks import cpu_ranks, make_stepper, step_ms

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.config.schema import LEVERS
from distbench.measure.flops import count_step
from distbench.measure.memory import allocations
from distbench.measure.steps import Stepper
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import keeping_freed_memory


def with_kept_memory(stepper: Stepper) -> float:
    with keeping_freed_memory():
        step_ms(stepper)  # the heap grows
        return step_ms(stepper)


def compare(workload: list[str], rounds: int, ranks: Ranks) -> None:
    def say(text: str) -> None:
        if ranks.rank == 0:
            print(f"  {text}", flush=True)

    tuned = [*workload, "recipe=tuned"]
    with compiling(load_config(tuned).compile, blocks=4 * len(LEVERS)) as compiler:
        variants = {lever: [f"tuned.{lever}=false"] for lever in LEVERS if lever != "keep_memory"}
        steppers = {
            name: make_stepper([*tuned, *off], ranks, compiler)
            for name, off in ({"all": []} | variants).items()
        }
        steps = {name: partial(step_ms, stepper) for name, stepper in steppers.items()}
        alternate(steps, 2)
        # This lever acts on the whole process, so it cannot take turns with the others.
        kept, freed = alternate(
            {"on": partial(with_kept_memory, steppers["all"]), "off": steps["all"]}, rounds
        ).values()
        say(f"without keep_memory: time {ratio(freed, kept)}")
        with keeping_freed_memory():
            alternate(steps, 1)
            samples = alternate(steps, rounds)
        for name, stepper in steppers.items():
            rise = max(ranks.gather(allocations(steps[name])[0]))
            sent = sum(count_step(stepper, stepper.workload.config.seq_len).collective_bytes.values())
            time = "" if name == "all" else f"time {ratio(samples[name], samples['all'])}, "
            label = name if name == "all" else f"without {name}"
            say(f"{label}: {time}a step takes {rise / 2**20:.0f} MiB and communicates {sent / 2**20:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    group = cpu_ranks(RANKS)
    for chosen in options.workloads:
        if group.rank == 0:
            print(chosen, flush=True)
        compare(WORKLOADS[chosen], options.rounds, group)
