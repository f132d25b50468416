"""distbench's stock step over that of a bare loop. Both live in the same processes, and so share their luck.

python benchmarks/overhead.py [--rounds 40] [WORKLOAD ...]
"""

import argparse
import sys
from functools import partial

from contest import HERE, RANKS, WORKLOADS
from in_ranks import cpu_ranks, make_stepper, step_cost
from paired import alternate, cost_of, median_ms, ratios

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.runtime.ranks import Ranks

sys.path.append(str(HERE / "contenders"))


def compare(name: str, loop: str, rounds: int, ranks: Ranks) -> None:
    from peer import make_step

    overrides = [*WORKLOADS[name], "compile=inductor" if loop == "compiled" else "compile=none"]
    config = load_config(overrides)
    bare = make_step(loop, config.model.config, config.batch_size, config.seq_len)
    with compiling(config.compile, blocks=8) as compiler:
        steps = {
            "ours": partial(step_cost, make_stepper(overrides, ranks, compiler)),
            "bare": lambda: cost_of(ranks.gather(bare())),
        }
        alternate(steps, 2)
        ours, theirs = alternate(steps, rounds).values()
    if ranks.rank == 0:
        print(
            f"{name}, {loop}: bare {median_ms(theirs):,.0f} ms, ours over it {ratios(ours, theirs)}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--loop", choices=["eager", "compiled"], default="compiled")
    options = parser.parse_args()
    group = cpu_ranks(RANKS)
    for chosen in options.workloads:
        compare(chosen, options.loop, options.rounds, group)
