"""Runs `distbench report` on made results."""

import csv

from made_results import MIB, make_result, save

from distbench.cli import main


def report(folder, *results):
    assert main(["report", str(save(folder / "runs", *results)), "--out", str(folder / "out")]) == 0
    return folder / "out"


def rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def three_ways():
    return [
        make_result(),
        make_result(keys={"parallel.name": "ddp"}, eager_ms=50, compiled_ms=40, memory=3000 * MIB, breaks=2),
        make_result(keys={"parallel.name": "fsdp1"}, eager_ms=10, compiled_ms=5, status="fail_accuracy"),
    ]
