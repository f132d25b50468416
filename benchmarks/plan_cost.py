"""The seconds and the resident memory that planning Llama 3 70B takes, by world size. Linux only.

python benchmarks/plan_cost.py
"""

import os
import subprocess
import sys
import time

if __name__ == "__main__":
    for size in (8, 512, 16384):
        keys = ["model=llama3_70b", "hardware=h100", "checkpointing=full", f"world_size={size}"]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "distbench.cli", "plan", *keys], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        print(
            f"{size:6} ranks: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB",
            flush=True,
        )
