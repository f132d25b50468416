"""`plan` against the table that torchtitan has published for Llama 3.1 8B.

python benchmarks/plan_torchtitan.py
"""

import json
import subprocess
import sys

KEYS = "model=llama3_8b batch_size=2 seq_len=8192 checkpointing=selective hardware=h100"
# They state their card's memory bandwidth, and say that its peak lies between the SXM's and the NVL's.
CARDS = {
    "the usual H100 SXM": "",
    "their bandwidth, the SXM's peak": "hardware.memory_gb_per_s=2400",
    "their bandwidth, the NVL's peak": "hardware.memory_gb_per_s=2400 hardware.half_tflops=835",
}
# By GPUs: tokens/s a GPU, eager and compiled, and GiB reserved, eager.
PUBLISHED = {8: (5762, 6667, 82.4), 128: (5605, 6514, 67.0)}


def plan(*keys: str) -> dict:
    command = [sys.executable, "-m", "distbench.cli", "plan", "--json", *keys]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def show(label: str, planned: float, published: float) -> None:
    print(f"{label:<36}{planned:10,.1f} against {published:8,.1f}  {planned / published - 1:+.1%}")


if __name__ == "__main__":
    plans = {}
    for card, rates in CARDS.items():
        print(card)
        for gpus, (*speeds, _) in PUBLISHED.items():
            plans[gpus] = plan(*KEYS.split(), *rates.split(), f"world_size={gpus}")
            for arm, published in zip(("eager", "compiled"), speeds, strict=True):
                show(
                    f"  {gpus} GPUs, {arm} tokens/s a GPU", plans[gpus][arm]["tokens_per_s"] / gpus, published
                )
    reserved = {gpus: found["reserved_memory_bytes"] / 2**30 for gpus, found in plans.items()}
    for gpus, (*_, published) in PUBLISHED.items():
        show(f"{gpus} GPUs, reserved GiB", reserved[gpus], published)
    show("GiB freed from 8 to 128 GPUs", reserved[8] - reserved[128], PUBLISHED[8][2] - PUBLISHED[128][2])
