"""How often the speed-up's interval contains 1 when the compiled arm runs the eager code too.

python benchmarks/same_arms.py [--runs 10] [WORKLOAD ...]
"""

import argparse

from contest import RANKS, WORKLOADS
from in_ranks import run_all

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=10, help="of each workload")
    options = parser.parse_args()
    for name in options.workloads:
        case = " ".join([*WORKLOADS[name], "compile=eager", "accuracy=false"])
        intervals = [result.speedup_ci for result in run_all(RANKS, options.runs * [case])]
        print(f"{name}: {sum(low <= 1 <= high for low, high in intervals)} of {len(intervals)} contain 1")
        print(" ", ", ".join(f"{low:.2f} to {high:.2f}" for low, high in intervals), flush=True)
