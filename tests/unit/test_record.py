"""result.json, the statistics in it and its table."""

import json
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES

from distbench.common.secrets import redact
from distbench.errors import BadInput
from distbench.guard.job import Job
from distbench.results import Result, load_result
from distbench.results.record import Arm, Failure, ModelFacts
from distbench.results.stats import speedup_interval, t_quantile
from distbench.results.store import as_json, claim_folder, save_result
from distbench.views.table import print_result

VERSION_1 = FIXTURES / "result_v1.json"


def blank():
    return Result(config={}, model=ModelFacts("a/b"), status="unchecked")


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_format_1_opens_whole():
    result = load_result(VERSION_1)
    assert (result.status, result.model.parameters, result.sharding.units) == ("pass", 158_016, 3)
    assert contains(as_json(result), json.loads(VERSION_1.read_text()))


def test_result_is_never_overwritten(tmp_path):
    folder = claim_folder(str(tmp_path), blank())
    stored = (folder / "result.json").read_bytes()
    with pytest.raises(BadInput, match="never overwritten"):
        claim_folder(str(tmp_path), blank())
    assert (folder / "result.json").read_bytes() == stored


def test_slow_steps_are_saved_as_they_come(tmp_path):
    job = Job(blank(), tmp_path, rank=0)
    stored = []
    for step, seconds in ((4, 0), (5, 1), (6, 3), (7, 4)):
        job.result.eager = Arm(samples_ms=[1.0] * step)
        with mock.patch("time.monotonic", return_value=job._start + seconds):
            job.progress(step, 100)
        stored.append(len(load_result(tmp_path).eager.samples_ms))
    job.close()
    assert stored == [4, 4, 6, 6]


def test_each_run_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {claim_folder(None, blank()) for _ in range(5)}
    assert len(folders) == 5
    assert {folder.parent for folder in folders} == {Path("outputs")}


def test_figure_that_is_not_finite_is_stored_as_null(tmp_path):
    result = blank()
    result.eager = Arm(losses=[1.0, math.nan, math.inf])
    save_result(tmp_path, result)
    assert load_result(tmp_path).eager.losses == [1.0, None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"schema_version": 1, "sta', "corrupt"),
        ("[]", "not a distbench result"),
        ('{"schema_version": 99, "status": "pass"}', "newer format 99"),
        ('{"schema_version": 1, "status": "fine", "config": {}, "model": {"name": "a"}}', "corrupt: status"),
    ],
)
def test_unreadable_result_is_named(tmp_path, content, message):
    (tmp_path / "result.json").write_text(content)
    with pytest.raises(BadInput, match=message):
        load_result(tmp_path)


def test_secrets_are_removed_and_nothing_else(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    kept = {"pad_token": "<pad>", "num_key_value_heads": 8, "arguments": ["generate.eos_token_id=198"]}
    leaky = {
        "message": "401 for key 0123456789abcdef at https://me:pw@example.org/a",
        "config": {"token": "abc", "db_password": "abc"},
        "arguments": ["model.config.api_key=abcdefghij", "hf_" + "a" * 34],
    }
    assert redact(kept) == kept
    assert redact(leaky) == {
        "message": "401 for key [redacted] at https://[redacted]@example.org/a",
        "config": {"token": "[redacted]", "db_password": "[redacted]"},
        "arguments": ["model.config.api_key=[redacted]", "[redacted]"],
    }


def test_table_shows_the_figures_and_keeps_text_as_text(capsys):
    result = load_result(VERSION_1)
    result.error = Failure(1, "[bold]index[/0] \x1b[2J")
    print_result(result)
    shown = capsys.readouterr().out
    assert f"{result.compiled.tokens_per_s:,.1f}" in shown
    assert f"{result.speedup:.2f}x speed-up" in shown
    assert "[bold]index[/0]" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(("degrees", "tabled"), [(1, 12.706), (2, 4.303), (9, 2.262), (1000, 1.962)])
def test_t_quantile_matches_the_tables(degrees, tabled):
    assert t_quantile(0.975, degrees) == pytest.approx(tabled, abs=2e-3)


@pytest.mark.parametrize(("pairs", "least_decided"), [(6, 80), (10, 150)])
def test_interval_covers_the_true_speedup_under_drift_and_spikes(pairs, least_decided):
    generator = np.random.default_rng(1)
    intervals = []
    for _ in range(200):
        drift = np.exp(np.cumsum(generator.normal(0, 0.05, pairs)))
        noise = np.exp(generator.normal(0, 0.1, (2, pairs))) * np.where(
            generator.random((2, pairs)) < 0.05, 3, 1
        )
        intervals.append(speedup_interval(1.3 * drift * noise[0], drift * noise[1]))
    assert sum(low <= 1.3 <= high for low, high in intervals) >= 186
    assert sum(low > 1 for low, _ in intervals) >= least_decided  # and it is narrow enough to be of use


@given(st.lists(st.tuples(st.floats(0.01, 1e5), st.floats(0.01, 1e5)), min_size=2, max_size=12))
def test_interval_holds_the_ratio_and_turns_over_with_the_arms(pairs):
    eager, compiled = zip(*pairs, strict=True)
    low, high = speedup_interval(eager, compiled)
    assert low <= np.median(eager) / np.median(compiled) <= high
    assert speedup_interval(compiled, eager) == pytest.approx([1 / high, 1 / low])


def test_one_pair_has_no_interval():
    assert speedup_interval([2.0], [1.0]) is None
