"""Compiled decoding against plain transformers, in alternation, at batch 1 in one process.

python benchmarks/decoding.py [KEY=VALUE ...]
"""

import sys
import time
from statistics import median

import torch
import transformers

from distbench.compile.compiler import compiling
from distbench.config.compose import load_config
from distbench.results.stats import speedup_interval
from distbench.runtime.ranks import join
from distbench.workload.prepare import build_model, prepare
from distbench.workload.tasks.generate import Clock, Generation

HUB = "HuggingFaceTB/SmolLM2-135M"
WORKLOAD = (
    f"model=hf model.hub={HUB} model.pretrained=true task=generate parallel=none device=cpu "
    "batch_size=1 seq_len=32 generate.max_new_tokens=32 steps=8"
)


def read_bandwidth(size_bytes: int) -> float:
    """The best rate, in bytes a second, at which a sum or a product streams that much memory."""
    matrix, vector = torch.rand(size_bytes // 4096, 1024), torch.rand(1024)
    seconds = []
    for stream in 10 * (matrix.sum, lambda: matrix @ vector):
        start = time.perf_counter()
        stream()
        seconds.append(time.perf_counter() - start)
    return matrix.nbytes / min(seconds)


def ms_a_token(token_ms: list[float]) -> float:
    return (token_ms[-1] - token_ms[0]) / (len(token_ms) - 1)


def main() -> None:
    config = load_config([*WORKLOAD.split(), *sys.argv[1:]])
    ranks = join(config.device, config.timeout)
    workload = prepare(config, ranks.device, 1, 1)
    plain = transformers.AutoModelForCausalLM.from_pretrained(HUB, dtype=torch.float32)
    batch = workload.step_batches(0, 0)[0]
    with compiling(workload.config.compile, len(workload.layout.blocks)) as compiler:
        task = Generation(build_model(workload, ranks, compiler), workload)

        def run(arm: str) -> tuple[float, list[int]]:
            if arm == "compiled":
                with compiler.arm(arm):
                    made = task.generate(batch)
                return ms_a_token(made.token_ms), made.tokens[0].tolist()
            clock, new = Clock(ranks.device), config.generate.max_new_tokens
            tokens = plain.generate(batch["input_ids"], max_new_tokens=new, stopping_criteria=[clock])
            return ms_a_token(clock.token_ms), tokens[0, config.seq_len :].tolist()

        arms = ("plain", "compiled")
        same = run("plain")[1] == run("compiled")[1]
        samples: dict[str, list[float]] = {arm: [] for arm in arms}
        for step in range(config.steps):
            for arm in arms[:: -1 if step % 2 else 1]:
                samples[arm].append(run(arm)[0])
    weights = sum(parameter.nbytes for parameter in plain.parameters())  # each is read once a token
    bandwidth = read_bandwidth(weights)
    for arm, times in samples.items():
        share = weights / (median(times) / 1000) / bandwidth
        print(f"{arm}: {1000 / median(times):.1f} tokens/s, {share:.0%} of {bandwidth / 1e9:.1f} GB/s")
    low, high = speedup_interval(samples["plain"], samples["compiled"])
    speedup = median(samples["plain"]) / median(samples["compiled"])
    print(f"speed-up {speedup:.2f} (95%: {low:.2f} to {high:.2f}); same tokens: {same}")


if __name__ == "__main__":
    main()
