"""How often the speed-up's interval contains 1 when the compiled arm runs the eager code too.

python benchmarks/same_arms.py [--runs 10] [WORKLOAD ...]
"""

import argparse

from contest import RANKS, WORKLOADS
from in_ranks import cpu_ranks, make_stepper

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.measure.timing import time_arms
from distbench.results.record import Arm, RankFigures
from distbench.runtime.ranks import Ranks


def intervals(workload: list[str], runs: int, ranks: Ranks) -> list[list[float]]:
    """Each run is the timing phase of a benchmark, with its default number of steps."""
    overrides = [*workload, "compile=eager"]
    config, found = load_config(overrides), []
    with compiling(config.compile, blocks=4) as compiler:
        stepper = make_stepper(overrides, ranks, compiler)
        for arm in config.arms:
            stepper.warm_up(arm, config.warmup)
        result = stepper.job.result
        for _ in range(runs):
            result.eager, result.compiled = (
                Arm(ranks=[*map(RankFigures, range(RANKS))]) for _ in config.arms
            )
            time_arms(stepper, {config.seq_len: None})
            found.append(result.speedup_ci)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=10, help="of each workload")
    options = parser.parse_args()
    group = cpu_ranks(RANKS)
    for name in options.workloads:
        spans = intervals(WORKLOADS[name], options.runs, group)
        if group.rank == 0:
            print(f"{name}: {sum(low <= 1 <= high for low, high in spans)} of {len(spans)} contain 1")
            print(" ", ", ".join(f"{low:.2f} to {high:.2f}" for low, high in spans), flush=True)
