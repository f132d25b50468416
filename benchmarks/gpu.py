"""On a CUDA machine, within 8 minutes: the GPU tests, then three models in bf16, stock and tuned.

python benchmarks/gpu.py [--out DIR] [KEY=VALUE ...]

It takes every visible GPU. The keys go to each run and each plan.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from distbench.errors import BadInput
from distbench.results import load_result
from distbench.results.record import GOOD_STATUSES

LIMIT_S = 480
TESTS_LIMIT_S = 180
_GRACE_S = 10
_DISTBENCH = [sys.executable, "-m", "distbench.cli"]
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
MODELS = {
    "llama_1b": ["model=llama3_8b", "batch_size=4", "seq_len=2048"]
    + [f"model.config.{key}={value}" for key, value in _LLAMA_1B.items()],
    "t5_large": ["model=t5_large", "batch_size=8", "seq_len=512"],
    "nanogpt": ["model=nanogpt", "batch_size=16", "seq_len=1024"],
}


def finish(process: subprocess.Popen, deadline: float) -> int | None:
    """The exit code, or None if time ran out. An interrupted run stores what it has measured."""
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
    try:
        process.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
    return None


def planned_memory(path: Path) -> int | None:
    text = path.read_text()
    return json.loads(text)["peak_memory_bytes"] if text.endswith("}\n") else None


def row(name: str, folder: Path) -> tuple[bool, str]:
    try:
        result = load_result(folder)
    except BadInput:
        return False, f"{name:<16} no result"
    if result.status not in GOOD_STATUSES:
        return False, f"{name:<16} {result.status}"
    eager, compiled = result.eager, result.compiled or result.eager
    sizes = (compiled.peak_memory_bytes, eager.peak_memory_bytes, planned_memory(folder.with_suffix(".json")))
    cells = [
        *(f"{arm.tokens_per_s:,.0f}" for arm in (eager, compiled)),
        f"{compiled.mfu:.1%}" if compiled.mfu else "-",
        *(f"{size / 2**30:.3f}" if size else "-" for size in sizes),
        result.status,
    ]
    return True, f"{name:<16}" + "".join(f"{cell:>16}" for cell in cells)


def main(out: Path, overrides: list[str]) -> int:
    start, ranks = time.monotonic(), torch.cuda.device_count()
    if not ranks and "device=cpu" not in overrides:
        sys.exit("there is no CUDA device here")
    out.mkdir(parents=True)
    cases = {
        f"{name}-{recipe}": [*keys, f"recipe={recipe}", "precision=bf16", f"nproc={ranks or 2}", *overrides]
        for name, keys in MODELS.items()
        for recipe in ("stock", "tuned")
    }
    # Plans need no GPU, so they are made beside the tests, and are over before anything is timed.
    plans = []
    for name, keys in cases.items():
        with (out / f"{name}.json").open("w") as stream:
            plans.append(subprocess.Popen([*_DISTBENCH, "plan", "--json", *keys], stdout=stream))
    pytest = [sys.executable, "-m", "pytest", "-q", "tests/gpu"]
    tests = subprocess.Popen(pytest, cwd=Path(__file__).resolve().parents[1])
    tests_code, *_ = (finish(process, start + TESTS_LIMIT_S) for process in (tests, *plans))
    for name, keys in cases.items():
        if time.monotonic() < (deadline := start + LIMIT_S - 2 * _GRACE_S):
            timing = ["accuracy=false", "steps=10", "wandb.mode=disabled", f"output_dir={out / name}"]
            finish(subprocess.Popen([*_DISTBENCH, "run", *timing, *keys]), deadline)
    rows = [row(name, out / name) for name in cases]
    headings = (
        "eager tokens/s",
        "compiled",
        "compiled MFU",
        "compiled GiB",
        "eager GiB",
        "planned GiB",
        "status",
    )
    print(16 * " " + "".join(f"{heading:>16}" for heading in headings), *(text for _, text in rows), sep="\n")
    verdict = {0: "passed" if ranks else "skipped", None: "ran out of time"}.get(tests_code, "FAILED")
    print(f"The GPU tests {verdict}. {time.monotonic() - start:.0f} s in all; the results are in {out}")
    return 0 if tests_code == 0 and all(good for good, _ in rows) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("outputs/gpu-%Y%m%d-%H%M%S")))
    options = parser.parse_args()
    sys.exit(main(options.out, options.overrides))
