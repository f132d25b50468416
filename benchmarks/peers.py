"""The tuned, compiled, sharded step against the peers, and against the machine's rate of matrix products.

python benchmarks/peers.py [--launches 3] [--rounds 8] [WORKLOAD ...]
"""

import argparse
import random
from collections import defaultdict
from statistics import median

from contest import WORKLOADS, contest, ours, peer
from paired import alternate, median_ms, ratios


def compare(workload: list[str], launches: int, rounds: int) -> None:
    commands = {
        "tuned": ours(*workload, "recipe=tuned"),
        "accelerate": peer("accelerate", workload),
        "fully_shard": peer("compiled", workload),
    }
    samples, rates = defaultdict(list), []
    for _ in range(launches):  # a process keeps its luck for life
        with contest(dict(random.sample(list(commands.items()), len(commands)))) as contenders:
            steps = {name: contender.step for name, contender in contenders.items()}
            flops = contenders["tuned"].ask("flops")
            for _ in range(rounds):
                rates.append(contenders["tuned"].ask("peak"))
                for name, taken in alternate(steps, 1).items():
                    samples[name] += taken
    tuned = median_ms(samples["tuned"])
    rate = median(rates)
    print(f"  tuned: {tuned:,.0f} ms, {1000 * flops / tuned / rate:.1%} of {rate / 1e9:.0f} GFLOP/s")
    for name in list(commands)[1:]:
        over = ratios(samples[name], samples["tuned"])
        print(f"  {name}: {median_ms(samples[name]):,.0f} ms, over tuned: {over}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    for chosen in options.workloads:
        print(chosen, flush=True)
        compare(WORKLOADS[chosen], options.launches, options.rounds)
