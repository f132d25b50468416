"""How long compare, check and report take on many results, start-up included. See docs/reports.md.

python benchmarks/many_results.py [COUNT ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from made_results import made_sweep, save


def seconds(*arguments: object) -> float:
    """The better of two, since a busy machine only adds time."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        command = [sys.executable, "-m", "distbench.cli", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        times.append(time.perf_counter() - start)
        if done.stderr:
            sys.exit(done.stderr)
    return min(times)


if __name__ == "__main__":
    print("| Results | `report` | `check` | `compare` (that many a side) |\n|--:|--:|--:|--:|")
    for count in map(int, sys.argv[1:] or ("1", "1000", "10000")):
        with tempfile.TemporaryDirectory() as scratch:
            base = save(Path(scratch, "base"), *made_sweep(count))
            new = save(Path(scratch, "new"), *made_sweep(count, seed=1, torch="2.14.0"))
            os.sync()
            times = [
                seconds("report", base, "--out", scratch),
                seconds("check", new, "--expected", Path(scratch, "accuracy.csv")),
                seconds("compare", base, new),
            ]
        print(f"| {count:,} | {' | '.join(f'{each:.1f} s' for each in times)} |", flush=True)
