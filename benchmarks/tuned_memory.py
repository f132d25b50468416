"""Peak memory of recipe=tuned over that of the stock eager arm.

python benchmarks/tuned_memory.py [WORKLOAD ...]
"""

import sys

from contest import MORE_WORKLOADS, RANKS, WORKLOADS
from in_ranks import run_once

if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        common = [*(WORKLOADS | MORE_WORKLOADS)[name], "steps=1", "accuracy=false", "diagnose=false"]
        stock, tuned = (run_once(RANKS, [*common, key]) for key in ("compile=none", "recipe=tuned"))
        base = stock.eager.peak_memory_bytes
        print(f"{name}: stock eager {base / 2**20:.0f} MiB")
        for arm, figures in tuned.arms().items():
            peak = figures.peak_memory_bytes
            print(f"  tuned {arm} {peak / 2**20:.0f} MiB, {peak / base:.3f} of it", flush=True)
