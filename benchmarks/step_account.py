"""Where the compiled step's time goes, by kind of operator, against the floor that its products set.

python benchmarks/step_account.py [--steps 9] [WORKLOAD ...] [KEY=VALUE ...]
"""

import argparse
from statistics import median

from contest import MORE_WORKLOADS, RANKS, WORKLOADS
from in_ranks import cpu_ranks, make_stepper, step_cost

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.measure.flops import count_step
from distbench.measure.peak import find_peak
from distbench.measure.profile import trace_again
from distbench.recipe.apply import tuned_process
from distbench.results.record import STEP_PARTS
from distbench.runtime.ranks import Ranks


def account(name: str, keys: list[str], steps: int, ranks: Ranks) -> None:
    config = load_config(keys)
    with compiling(config.compile, blocks=8) as compiler:
        stepper = make_stepper(keys, ranks, compiler)
        with tuned_process(stepper.workload.recipe):
            flops, traced, rates = count_step(stepper, config.seq_len).flops, [], []
            for _ in range(3):
                step_cost(stepper)
            for step in range(steps):
                rates.append(find_peak(ranks, stepper.workload.precision.products).flops_per_s)
                traced.append(trace_again(stepper, config.arms[-1], step).slowest)
    if ranks.rank == 0:
        floor, whole = 1000 * flops / median(rates), median(step.step_ms for step in traced)
        print(f"{name}: a traced step takes {whole:,.0f} ms, and its FLOPs at the probed rate {floor:,.0f}")
        for part in STEP_PARTS:
            ms = median(step.parts_ms[part] for step in traced)
            print(f"  {part:14} {ms:6,.0f} ms {ms / whole:6.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORKLOAD | KEY=VALUE")
    parser.add_argument("--steps", type=int, default=9)
    options = parser.parse_args()
    group, more = cpu_ranks(RANKS), [word for word in options.words if "=" in word]
    for chosen in [word for word in options.words if "=" not in word] or WORKLOADS:
        account(
            chosen, [*(WORKLOADS | MORE_WORKLOADS)[chosen], *(more or ["recipe=tuned"])], options.steps, group
        )
