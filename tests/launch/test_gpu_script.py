"""benchmarks/gpu.py, on a CPU and a tiny model."""

import importlib
import json

import pytest
from paths import CHECKOUT

from distbench.commands.run import parse
from distbench.results import load_result


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    return importlib.import_module("gpu")


def test_each_case_parses_and_the_first_two_are_checked(gpu):
    cases = [gpu.case_keys(case, ["nproc=1"], False) for part in gpu.PARTS.values() for case in part.values()]
    for keys in cases:
        parse(keys)
    assert ["accuracy=false" in keys for keys in cases[:3]] == [False, False, True]


def test_a_part_keeps_its_figures_when_time_runs_out(gpu, tmp_path, monkeypatch):
    keys = gpu.case_keys(gpu.PARTS["plan"]["llama_1b"], ["device=cpu", "nproc=1", "steps=1"], tiny=True)
    measure, stored = gpu.measure, tmp_path / "plan.json"

    def only_the_first(keys, folder, deadline):
        return measure(keys, folder, 0 if stored.exists() else deadline)

    monkeypatch.setattr(gpu, "measure", only_the_first)
    assert not gpu.run_part("plan", {"first": keys, "late": ["model=none_such"]}, tmp_path)
    first, late = json.loads(stored.read_text()).values()
    assert first["eager_step_ms"] == load_result(tmp_path / "plan-first").eager.step_ms
    assert first["plan_over_eager_peak_memory_bytes"] == pytest.approx(1, abs=0.05)
    assert late["status"] == "not run"
