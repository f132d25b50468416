"""How often `distbench compare` is right, on real launches with planted faults. See docs/gates.md.

    python benchmarks/gate.py launch DIR [--rounds 30] [--seconds S]
    python benchmarks/gate.py score DIR

`launch` goes on where it stopped, so it can be run in pieces while the machine is idle.
"""

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from distbench.gates.findings import INCONCLUSIVE, REGRESSED, Rules
from distbench.gates.verdicts import Judgement, compare, exit_code
from distbench.results import load_result
from distbench.results.launches import Launch, find_launches

KEYS = (
    "model=custom model.build=planted.build model.batch=planted.batch batch_size=8 seq_len=64 steps=20 "
    "device=cpu parallel=none compile=eager accuracy=false wandb.mode=disabled"
)
# Memory and graph breaks are judged apart and are not timed, so `heavy` has both faults.
KINDS = ("sound", "slow", "heavy")
SLOW_DOWN, GROWTH = 0.20, 0.05
HEADINGS = (
    "Itself: regressed",
    "Itself: inconclusive",
    "20% slower: caught",
    "20% slower: passed",
    "5% more memory: caught",
    "One more break: caught",
)


def launch(folder: Path, rounds: int, kinds: Sequence[str], seconds: float) -> None:
    """Sound and faulty launches take turns, so that they meet the same drift in the machine."""
    deadline = time.monotonic() + seconds
    for index in range(rounds):
        for kind in kinds:
            target = folder / kind / f"{index:03}"
            if target.exists():
                continue
            if time.monotonic() > deadline:
                return
            environment = os.environ | _faults(kind, folder) | {"OMP_NUM_THREADS": "1"}
            environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path])
            command = [sys.executable, "-m", "distbench", *KEYS.split(), f"output_dir={target}"]
            subprocess.run(command, env=environment, check=True, capture_output=True)


def _faults(kind: str, folder: Path) -> dict[str, str]:
    if kind == "slow":
        return {"PLANTED_SLOW_DOWN": str(SLOW_DOWN)}
    if kind == "heavy":
        peak = load_result(folder / "sound" / "000").eager.peak_memory_bytes
        return {"PLANTED_BYTES": str(round(GROWTH * peak)), "PLANTED_GRAPH_BREAK": "1"}
    return {}


def score(folder: Path, repeats: list[int], comparisons: int, rules: Rules) -> None:
    """Each comparison draws its launches anew, and never puts one on both sides."""
    pools = {kind: find_launches([folder / kind]) for kind in KINDS}
    for kind, pool in pools.items():
        steps = [launch.result.compiled.step_ms for launch in pool]
        spread = statistics.stdev(map(math.log, steps))
        print(
            f"{kind}: {len(pool)} launches of {statistics.median(steps):.1f} ms a step, spread {spread:.1%}"
        )
    print(f"\nOf {comparisons} comparisons:\n")
    print("| Launches a side", *HEADINGS, sep=" | ", end=" |\n")
    print("|--:" * (1 + len(HEADINGS)) + "|")
    for count in repeats:
        chance = random.Random(0)
        itself, slow, heavy = (
            [_draw(chance, pools["sound"], pool, count, rules) for _ in range(comparisons)]
            if len(pool) >= count * (2 if kind == "sound" else 1) and len(pools["sound"]) >= count
            else []
            for kind, pool in pools.items()
        )
        cells = [
            _tally(itself, lambda j: j.verdict == REGRESSED),
            _tally(itself, lambda j: j.verdict == INCONCLUSIVE),
            _tally(slow, lambda j: j.on("speed") == REGRESSED),
            _tally(slow, lambda j: exit_code([j]) == 0),
            _tally(heavy, lambda j: j.on("memory") == REGRESSED),
            _tally(heavy, lambda j: j.on("graph_breaks") == REGRESSED),
        ]
        print(f"| {count} | {' | '.join(cells)} |")

    # Drift in the machine tells against sides that are launched one after the other, so try that too.
    print("\nConsecutive sound launches against the next as many:\n")
    for count in repeats:
        sound = pools["sound"]
        runs = [sound[start : start + 2 * count] for start in range(len(sound) - 2 * count + 1)]
        judgements = [compare(run[:count], run[count:], rules)[0] for run in runs]
        print(
            f"{count} a side: {_tally(judgements, lambda j: j.verdict == REGRESSED)} of {len(runs)} regressed"
        )


def _draw(
    chance: random.Random, sound: list[Launch], other: list[Launch], count: int, rules: Rules
) -> Judgement:
    base = chance.sample(sound, count)
    taken = {launch.path for launch in base}
    new = chance.sample([launch for launch in other if launch.path not in taken], count)
    (judgement,) = compare(base, new, rules)
    return judgement


def _tally(judgements: list[Judgement], counts: Callable[[Judgement], bool]) -> str:
    return str(sum(map(counts, judgements))) if judgements else "-"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["launch", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=30, help="launches of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no launch after this long")
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 3, 5, 10], help="launches a side")
    parser.add_argument("--comparisons", type=int, default=1000)
    parser.add_argument("--tolerance", type=float, default=5, help="of speed, in percent")
    options = parser.parse_args()
    if options.action == "launch":
        launch(options.folder, options.rounds, options.kinds, options.seconds)
    else:
        score(options.folder, options.repeats, options.comparisons, Rules(options.tolerance / 100))
