"""The figures that only a CUDA machine can give, in parts of under 8 minutes. The most telling is first.

  main    the main job with its check, a Llama of 1.2B parameters with its check, and batch_size=auto
  tuned   recipe=tuned against stock, compiled
  blocks  the levers for the blocks, each against the tuned run without it
  head    the same for the levers of the head
  plan    plans against eager runs
  tests   the tests in tests/gpu

It takes every visible GPU, and without a PART it runs all of them. The keys go to each run and each plan.
After each run it prints the figures, and adds them to DIR/PART.json.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from distbench.errors import BadInput
from distbench.results import load_result
from distbench.results.record import GOOD_STATUSES
from distbench.results.setups import failure_cause

Row = dict[str, Any]

LIMIT_S = 450  # of a part, before the grace
_RUN_LIMIT_S = 240  # so that one hang leaves time for the next run
_GRACE_S = 10
_DISTBENCH = [sys.executable, "-m", "distbench.cli"]
_SIZES = ("model.config.", "seq_len=")  # what --tiny leaves out
_LLAMA_1B = (
    "model=llama3_8b batch_size=4 seq_len=2048 model.config.hidden_size=2048 "
    "model.config.num_hidden_layers=16 model.config.intermediate_size=8192 "
    "model.config.tie_word_embeddings=true"
)
_MIXTRAL_1B = (
    "model=mixtral batch_size=4 seq_len=2048 model.config.hidden_size=2048 model.config.num_hidden_layers=4 "
    "model.config.intermediate_size=4096"
)
_T5 = "model=t5_large batch_size=8 seq_len=512"
_EAGER = "compile=none accuracy=false"
_GEMMA_1B = (
    "model=gemma3_27b batch_size=4 seq_len=2048 model.config.hidden_size=1024 "
    "model.config.num_hidden_layers=6 model.config.intermediate_size=4096 "
    "model.config.final_logit_softcapping=30.0"
)


def _without(name: str, keys: str, *levers: str) -> dict[str, str]:
    tuned = f"{keys} recipe=tuned accuracy=false diagnose=false"
    return {f"{name}_all": tuned} | {
        f"{name}_without_{each}": f"{tuned} tuned.{each}=false" for each in levers
    }


PARTS = {
    "main": {
        "llama": "model=llama",
        "llama_1b": _LLAMA_1B,
        "llama_auto": "model=llama batch_size=auto accuracy=false",
    },
    "tuned": {
        f"{name}_{recipe}": f"{keys} recipe={recipe} accuracy=false"
        for name, keys in {"llama_1b": _LLAMA_1B, "t5_large": _T5}.items()
        for recipe in ("stock", "tuned")
    },
    "blocks": _without("llama_1b", _LLAMA_1B, "recompute_pointwise", "optimizer_in_backward")
    | _without(
        "accumulating", f"{_LLAMA_1B} grad_accum=4 parallel.reshard_after_forward=false", "keep_gathered"
    ),
    "head": _without("gemma_1b", _GEMMA_1B, "chunked_loss")
    | _without("gpt2", "model=gpt2 batch_size=16 seq_len=1024", "padded_head")
    | _without("bert", "model=bert batch_size=32 seq_len=512", "labelled_only"),
    "plan": {
        "llama_1b": f"{_LLAMA_1B} {_EAGER}",
        "llama_1b_full": f"{_LLAMA_1B} {_EAGER} checkpointing=full recipe=tuned batch_size=2 seq_len=8192",
        "llama_1b_lora": f"{_LLAMA_1B} {_EAGER} lora.rank=16 max_grad_norm=1",
        "mixtral_1b": f"{_MIXTRAL_1B} {_EAGER}",
        "llama_1b_fp32": f"{_LLAMA_1B} {_EAGER} precision=fp32 batch_size=1",
        "llama_1b_generate": f"{_LLAMA_1B} {_EAGER} task=generate parallel=none",
        "t5_large": f"{_T5} {_EAGER} checkpointing=selective",
        "nanogpt": f"model=nanogpt batch_size=16 seq_len=1024 {_EAGER}",
    },
}


def case_keys(case: str, overrides: list[str], tiny: bool) -> list[str]:
    """The last value of a key wins."""
    own = [word for word in case.split() if not (tiny and word.startswith(_SIZES))] + ["size=tiny"] * tiny
    return list({word.partition("=")[0]: word for word in (*own, *overrides)}.values())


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


def make_plans(cases: dict[str, list[str]], out: Path, deadline: float) -> dict[str, Row]:
    """They need no GPU, so they are made side by side, and are over before anything is timed."""
    paths, processes = {name: out / f"plan-{name}.json" for name in cases}, {}
    for name, keys in cases.items():
        with paths[name].open("w") as stream:
            processes[name] = subprocess.Popen([*_DISTBENCH, "plan", "--json", *keys], stdout=stream)
    made = [name for name, process in processes.items() if finish(process, deadline) == 0]
    return {name: json.loads(paths[name].read_text()) for name in made}


def measure(keys: list[str], folder: Path, deadline: float) -> Row:
    if time.monotonic() >= deadline:
        return {"status": "not run", "cause": "the part ran out of time"}
    command = [*_DISTBENCH, "run", "wandb.mode=disabled", f"output_dir={folder}", *keys]
    code = finish(subprocess.Popen(command), deadline)
    try:
        result = load_result(folder)
    except BadInput:
        return {"status": "no result", "cause": "out of time" if code is None else f"exit code {code}"}
    row: Row = {"status": result.status, "seconds": result.seconds, "batch_size": result.config["batch_size"]}
    if result.status not in GOOD_STATUSES:
        return row | {"cause": "out of time" if code is None else failure_cause(result)}
    row["check"] = result.accuracy.scope if result.accuracy else None
    for name, arm in result.arms().items():
        figures = ("step_ms", "tokens_per_s", "mfu", "peak_memory_bytes", "reserved_memory_bytes")
        row |= {f"{name}_{figure}": getattr(arm, figure) for figure in figures}
    return row


def ratios(row: Row, label: str, own: Row, other: Row) -> Row:
    return row | {f"{label}_{key}": own[key] / other[key] for key in own if own[key] and other.get(key)}


def compared(name: str, rows: dict[str, Row], plan: Row | None) -> Row:
    """Adds the ratios of tuned to stock, of a run without a lever to one with all, and of plan to run."""
    row = rows[name]
    own = {key: row.get(key) for key in ("compiled_tokens_per_s", "compiled_peak_memory_bytes")}
    if name.endswith("_tuned"):
        row = ratios(row, "over_stock", own, rows[name.replace("_tuned", "_stock")])
    if "_without_" in name:
        row = ratios(row, "over_all", own, rows[f"{name.partition('_without_')[0]}_all"])
    if plan:
        sizes = {f"eager_{key}": plan[key] for key in ("peak_memory_bytes", "reserved_memory_bytes")}
        row = ratios(row, "plan_over", sizes | {"eager_step_ms": plan["eager"]["step_ms"]}, row)
    return row


def run_part(part: str, cases: dict[str, list[str]], out: Path) -> bool:
    start, rows = time.monotonic(), dict[str, Row]()
    plans = make_plans(cases, out, start + LIMIT_S / 3) if part == "plan" else {}
    for name, keys in cases.items():
        deadline = min(start + LIMIT_S, time.monotonic() + _RUN_LIMIT_S)
        rows[name] = {"keys": keys} | measure(keys, out / f"{part}-{name}", deadline)
        rows[name] = compared(name, rows, plans.get(name))
        (out / f"{part}.json").write_text(json.dumps(rows, indent=1))
        print(f"{part} {name}:", json.dumps(rows[name]), flush=True)
    planned = part != "plan" or len(plans) == len(cases)
    return planned and all(row["status"] in GOOD_STATUSES for row in rows.values())


def run_tests(out: Path) -> bool:
    with (out / "tests.log").open("w") as log:
        pytest = [sys.executable, "-u", "-m", "pytest", "-v", "tests/gpu"]
        tests = subprocess.Popen(pytest, cwd=Path(__file__).resolve().parents[1], stdout=log)
    code = finish(tests, time.monotonic() + LIMIT_S)
    print((out / "tests.log").read_text())
    return code == 0


def main(parts: list[str], overrides: list[str], out: Path, tiny: bool) -> int:
    import torch

    ranks = torch.cuda.device_count()
    if not ranks and "device=cpu" not in overrides:
        sys.exit("there is no CUDA device here")
    if taken := [part for part in parts if any(out.glob(f"{part}[-.]*"))]:
        sys.exit(f"{out} already holds the part {taken[0]}")
    out.mkdir(parents=True, exist_ok=True)
    failed, overrides = False, [f"nproc={ranks or 2}", *overrides]
    for part in parts:
        start = time.monotonic()
        cases = {name: case_keys(case, overrides, tiny) for name, case in PARTS.get(part, {}).items()}
        good = run_tests(out) if part == "tests" else run_part(part, cases, out)
        print(f"The part {part} {'is done' if good else 'FAILED'} after {time.monotonic() - start:.0f} s.")
        failed |= not good
    print(f"The figures and results are in {out}")
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PART | KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("outputs/gpu-%Y%m%d-%H%M%S")))
    parser.add_argument("--tiny", action="store_true", help="try the script itself, on tiny models")
    options, known = parser.parse_intermixed_args(), [*PARTS, "tests"]
    parts = [word for word in options.words if "=" not in word]
    if unknown := set(parts) - set(known):
        parser.error(f"{unknown.pop()} is no part; they are {', '.join(known)}")
    overrides = [word for word in options.words if "=" in word]
    sys.exit(main(parts or known, overrides, options.out.resolve(), options.tiny))
