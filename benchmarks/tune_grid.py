"""`tune` against a sweep of the whole grid, which it does not see.

python benchmarks/tune_grid.py DIR [--repeats 2]

Both go on where they stopped.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from distbench.common.units import parse_size
from distbench.results import load_result
from distbench.results.stats import LAUNCH_NOISE, launch_ratio

_DISTBENCH = [sys.executable, "-m", "distbench.cli"]
GRID = {"batch_size": "2,4,8", "checkpointing": "none,full", "recipe": "stock,tuned"}
FIXED = (
    "model=llama size=tiny model.config.vocab_size=4096 model.config.hidden_size=128 seq_len=256 "
    "model.config.intermediate_size=512 model.config.num_hidden_layers=4 device=cpu nproc=2 compile=none "
    "steps=10 parallel=fsdp parallel.reshard_after_forward=true model.wrap=[LlamaDecoderLayer] "
    "parallel.tensor=1 parallel.context=1 parallel.expert=1 wandb.mode=disabled"
)
MEMORY_LIMIT = "100MiB"  # it rules out the settings that would be fastest


def main(folder: Path, repeats: int) -> None:
    keys = [*FIXED.split(), *(f"{key}={values}" for key, values in GRID.items())]
    sweep = ["sweep", *keys, "accuracy=false", f"repeats={repeats}", f"output_dir={folder / 'sweep'}"]
    subprocess.run([*_DISTBENCH, *sweep], check=True, stdout=sys.stderr)
    rates, fits = defaultdict(list), {}
    for path in (folder / "sweep").rglob("result.json"):
        result = load_result(path)
        point = tuple(str(result.config[key]) for key in GRID)
        rates[point].append(result.eager.tokens_per_s)
        fits[point] = result.eager.peak_memory_bytes <= parse_size(MEMORY_LIMIT)
    limits = [f"memory_limit={MEMORY_LIMIT}", f"max_runs={len(rates) // 3}"]
    tune = ["tune", "--json", *keys, *limits, f"output_dir={folder / 'tune'}"]
    ranking = json.loads(subprocess.run([*_DISTBENCH, *tune], check=True, stdout=subprocess.PIPE).stdout)[
        "ranking"
    ]
    pick = tuple(ranking[0]["settings"][key] for key in GRID)
    order = sorted(rates, key=lambda point: -geometric_mean(rates[point]))
    for point in order:
        marks = ("" if fits[point] else "too large") + (" <- picked" if point == pick else "")
        print(f"{' '.join(point):<16}{geometric_mean(rates[point]):10,.0f} tokens/s  {marks}")
    share = launch_ratio(rates[next(filter(fits.get, order))], rates[pick], LAUNCH_NOISE)
    print(
        f"{sum(entry['launches'] for entry in ranking)} runs for {len(rates)} points; the pick has "
        f"{share.value:.3f} (95%: {share.low:.2f} to {share.high:.2f}) of the best speed that fits"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    main(options.folder, options.repeats)
