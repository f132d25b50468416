"""`plan` against the table that torchtitan has published for Llama 3.1 8B.

python benchmarks/plan_torchtitan.py
"""

import json
import subprocess
import sys

# Their H100s have 96 GB and are capped at 500 W. Only the memory's size is told to the plan.
KEYS = "model=llama3_8b batch_size=2 seq_len=8192 checkpointing=selective hardware=h100 hardware.memory=95GiB"
# By GPUs: tokens/s a GPU, eager and compiled, and GiB reserved, eager.
PUBLISHED = {8: (5762, 6667, 82.4), 128: (5605, 6514, 67.0)}


def plan(*keys: str) -> dict:
    command = [sys.executable, "-m", "distbench.cli", "plan", "--json", *keys]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def show(label: str, planned: float, published: float) -> None:
    print(f"{label:<36}{planned:10,.1f} against {published:8,.1f}  {planned / published - 1:+.1%}")


if __name__ == "__main__":
    reserved = {}
    for gpus, (eager, compiled, memory) in PUBLISHED.items():
        found = plan(*KEYS.split(), f"world_size={gpus}", *sys.argv[1:])
        reserved[gpus] = found["reserved_memory_bytes"] / 2**30
        show(f"{gpus} GPUs, eager tokens/s a GPU", found["eager"]["tokens_per_s"] / gpus, eager)
        show(f"{gpus} GPUs, compiled tokens/s a GPU", found["compiled"]["tokens_per_s"] / gpus, compiled)
        show(f"{gpus} GPUs, reserved GiB", reserved[gpus], memory)
        print("   ", {kind: round(size / 2**30, 1) for kind, size in found["memory_breakdown"].items()})
    show("GiB freed from 8 to 128 GPUs", reserved[8] - reserved[128], PUBLISHED[8][2] - PUBLISHED[128][2])
