"""How often the accuracy check fails a right model. It prints each run that is no pass, and the counts.

python benchmarks/false_alarms.py [--models A,B] [--precisions fp32,bf16] [--seeds N] [KEY=VALUE ...]
"""

import argparse
import gc
import itertools
import json
from collections import Counter

from in_ranks import cpu_ranks, run_here

from distbench.commands.models import catalogue_names
from distbench.config.compose import load_config
from distbench.results.setups import failure_cause


def distinct_tiny_models() -> list[str]:
    """Of names whose tiny variants differ in nothing that runs, such as t5 and t5_large, the first."""
    first: dict[str, str] = {}
    for name in catalogue_names():
        model = load_config([f"model={name}", "size=tiny"]).model
        first.setdefault(json.dumps([model.architecture, model.build, model.wrap, model.config]), name)
    return list(first.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models")
    parser.add_argument("--precisions", default="fp32,bf16,fp16,amp")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("keys", nargs="*")
    options = parser.parse_args()
    ranks = cpu_ranks(2)
    models = options.models.split(",") if options.models else distinct_tiny_models()
    counts: Counter[tuple[str, str]] = Counter()
    for seed in range(options.seeds):
        for model, precision in itertools.product(models, options.precisions.split(",")):
            keys = [f"model={model}", f"precision={precision}", f"seed={seed}"]
            result = run_here([*keys, "size=tiny", "steps=3", "warmup=0", *options.keys], ranks)
            counts[precision, result.status] += 1
            if result.status != "pass" and ranks.rank == 0:
                print(*keys, result.status, failure_cause(result), flush=True)
            gc.collect()
            gc.freeze()  # or each run's collections would walk all that was ever imported
        if ranks.rank == 0:
            print(
                f"after {seed + 1} seed(s):",
                *(f"{' '.join(key)} {n};" for key, n in sorted(counts.items())),
                flush=True,
            )
