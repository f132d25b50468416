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
            subprocess.run([*torchrun, *job, *sys.argv[1:]], env=environment, check=True)
            elapsed = time.perf_counter() - start
            print(f"{cache} cache: {load_result(f'{scratch}/{cache}').status} in {elapsed:.0f} s", flush=True)
