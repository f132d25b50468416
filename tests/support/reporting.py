"""Made results for the report and the dashboard, and readers of what the commands write."""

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


def table_rows(output):
    return [line.split() for line in output.splitlines() if "nproc=" in line and ":" not in line]


def sweep_of_many_keys():
    keys = {"parallel.name": "ddp", "compile.scope": "model", "model.config.width": 8}
    return make_result(), make_result("t5", keys=keys, ranks=4, torch="2.14.0", device_name="Other")
