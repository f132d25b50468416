"""Seconds from launch to the full verdict of the main job, on a cold and then a warm compile cache.

python benchmarks/main_job.py [KEY=VALUE ...]
"""

import os
import subprocess
import sys
import tempfile
import time

from distbench.results import load_result

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # TMPDIR too, since inductor keeps its precompiled headers there whatever its cache folder is.
        environment = {**os.environ, "TMPDIR": scratch, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        for cache in ("cold", "warm"):
            job = ["-m", "distbench", "model=llama", "wandb.mode=offline", f"output_dir={scratch}/{cache}"]
            start = time.perf_counter()
            verdict = None
            with subprocess.Popen(
                [*torchrun, *job, *sys.argv[1:]], env=environment, stdout=subprocess.PIPE, text=True
            ) as run:
                for line in run.stdout:
                    print(line, end="")
                    if line.startswith("status"):
                        verdict = time.perf_counter() - start
            ended, result = time.perf_counter() - start, load_result(f"{scratch}/{cache}")
            timed = sum(sum(arm.samples_ms) for arm in result.arms().values()) / 1000
            print(
                f"{cache} cache: {result.status} after {verdict:.0f} s, {verdict / timed:.2f} times its "
                f"{timed:.1f} s of timed steps; logged and ended after {ended:.0f} s",
                flush=True,
            )
