import json
import math
import random

import pytest
from comparing import comparer, finding, repeats, steady, sweep
from hypothesis import given
from hypothesis import strategies as st
from made_results import MIB, make_result, save

from distbench.cli import main
from distbench.results.record import Peak
from distbench.results.stats import launch_ratio, launches_needed


@pytest.fixture
def compare(tmp_path, capsys):
    return comparer(tmp_path, capsys)


def test_steady_repeats_are_unchanged_and_the_upgrade_is_shown(compare):
    code, (pair,) = compare(steady(), steady(torch="2.14.0"))
    assert code == 0
    assert list(pair["verdicts"].values()) == ["unchanged"] * 5
    assert pair["environment_differences"] == {"versions.torch": ["2.13.0", "2.14.0"]}
    assert pair["config_differences"] == {}


@pytest.mark.parametrize(
    ("change", "aspect", "verdict", "code"),
    [
        ({"scale": 1.2}, "speed", "regressed", 1),
        ({"scale": 1.03}, "speed", "unchanged", 0),
        ({"scale": 0.8}, "speed", "improved", 0),
        ({"memory": 1050 * MIB}, "memory", "regressed", 1),
        ({"memory": 1010 * MIB}, "memory", "unchanged", 0),
        ({"memory": 900 * MIB}, "memory", "improved", 0),
        ({"compression": 1.1}, "memory", "regressed", 1),
        ({"memory": None}, "memory", "not comparable", 3),
        ({"breaks": 2}, "graph_breaks", "regressed", 1),
        ({"breaks": 0}, "graph_breaks", "improved", 0),
        ({"status": "fail_accuracy"}, "accuracy", "regressed", 1),
        ({"status": "OOM"}, "accuracy", "regressed", 1),
        ({"status": "running"}, "accuracy", "regressed", 1),
        ({"status": "unchecked", "keys": {"accuracy": False}}, "accuracy", "not comparable", 3),
        ({"device_name": "Other CPU"}, "speed", "not comparable", 3),
        ({"keys": {"batch_size": 16}}, "memory", "not comparable", 3),
        ({"keys": {"model.config.dropout": 0.1}}, "speed", "not comparable", 3),
        ({"ranks": 4}, "speed", "not comparable", 3),
        ({"keys": {"seed": 1, "wandb.group": "b", "output_dir": "b"}}, "speed", "unchanged", 0),
    ],
)
def test_each_change_gets_its_verdict(compare, change, aspect, verdict, code):
    got, (pair,) = compare(steady(breaks=1), steady(**{"breaks": 1} | change))
    assert (got, pair["verdicts"][aspect]) == (code, verdict)


def test_the_change_and_its_interval_are_a_t_test_on_launches(compare):
    _, (pair,) = compare(repeats(1 / 1.1, 1, 1.1), repeats(2 / 1.1, 2, 2.2))
    found = finding(pair, "eager median step")
    reach = math.exp(2.776 * math.log(1.1) * math.sqrt(2 / 3))
    assert (found["base"], found["new"], found["change"]) == pytest.approx((100, 200, 1))
    assert found["interval"] == pytest.approx([2 / reach - 1, 2 * reach - 1], abs=1e-3)


def test_tight_steps_in_single_launches_do_not_prove_a_small_change(compare):
    code, (pair,) = compare(repeats(1, jitter=0.001), repeats(1.08, jitter=0.001))
    assert (code, pair["verdicts"]["speed"]) == (3, "inconclusive")
    assert "repeats=5" in finding(pair, "eager median step")["note"]
    assert compare(repeats(1, jitter=0.001), repeats(1.08, jitter=0.001), "--noise", "1%")[0] == 1


def test_single_launches_prove_a_large_change_unless_they_were_disturbed(compare):
    assert compare(repeats(1), repeats(1.2))[0] == 1
    assert compare(repeats(1), repeats(1.2, jitter=0.2))[0] == 3


def test_the_advised_repeats_settle_an_inconclusive_pair(compare):
    _, (pair,) = compare(repeats(0.9, 1, 1.1), repeats(1.08, 1.2, 1.32))
    note = finding(pair, "eager median step")["note"]
    assert "repeats=8 " in note
    spread = [0.87, 0.9, 0.95, 1, 1, 1.05, 1.1, 1.13]
    assert compare(repeats(*spread), repeats(*(1.2 * scale for scale in spread)))[0] == 1


def test_copies_of_a_launch_are_not_repeats(compare):
    code, (pair,) = compare(repeats(1) * 4, repeats(1.08) * 4)
    assert (code, len(pair["base"])) == (3, 1)


def test_a_set_against_itself_is_unchanged(compare):
    results = repeats(1, jitter=0.3)
    assert compare(results, results)[0] == 0


def test_a_slower_compiled_arm_shows_through_noise_that_both_arms_share(compare):
    scales = (0.7, 1, 1.4)
    new = [make_result(eager_ms=100 * scale, compiled_ms=96 * scale) for scale in scales]
    code, (pair,) = compare(repeats(*scales), new)
    assert code == 1
    assert finding(pair, "speed-up over eager")["change"] == pytest.approx(80 / 96 - 1)


def on_a_busy_machine(*loads, scale=1.0):
    results = repeats(*(load * scale for load in loads))
    for result, load in zip(results, loads, strict=True):
        result.peak = Peak(1e11 / load, "measured")
    return results


def test_the_matmul_rate_tells_a_busy_machine_from_slow_code(compare):
    code, (pair,) = compare(on_a_busy_machine(1, 1.01, 1.02), on_a_busy_machine(1.3, 1.31, 1.32))
    assert code == 3
    assert "matmul rate changed by -23%" in finding(pair, "eager median step")["note"]
    code, (pair,) = compare(on_a_busy_machine(1, 1.3, 1.6), on_a_busy_machine(1.6, 1, 1.3, scale=1.2))
    assert code == 1
    assert finding(pair, "eager fastest step")["change"] == pytest.approx(0.2)


def test_a_faster_matmul_alone_is_no_regression(compare):
    new = on_a_busy_machine(1, 1.3, 1.6)
    for result in new:
        result.peak.flops_per_s *= 1.5
    assert compare(on_a_busy_machine(1, 1.3, 1.6), new)[0] == 3


def test_compile_time_is_compared_only_under_the_same_cache(compare):
    def compiled_in(seconds, hits, **more):
        results = steady(**more)
        for result in results:
            result.compile.seconds, result.compile.cache_hits, result.compile.cache_misses = (
                seconds,
                hits,
                2 - hits,
            )
        return results

    code, (pair,) = compare(compiled_in(3, hits=2), compiled_in(30, hits=0))
    assert (code, pair["verdicts"]["compile_time"]) == (0, "not comparable")
    code, (pair,) = compare(compiled_in(20, hits=0), compiled_in(30, hits=0))
    assert (code, pair["verdicts"]["compile_time"]) == (1, "regressed")
    assert compare(compiled_in(0.2, hits=2), compiled_in(0.6, hits=2))[0] == 0


def test_one_slow_compile_on_a_disturbed_machine_is_no_regression(compare):
    base, new = make_result(jitter=0.3), make_result(jitter=0.3)
    new.compile.seconds = 1.6 * base.compile.seconds
    assert compare([base], [new])[1][0]["verdicts"]["compile_time"] == "inconclusive"


def test_points_pair_by_config_and_a_missing_one_fails(compare):
    code, pairs = compare(sweep(1, 2, 4), sweep(8, 2, 1))
    assert code == 1
    assert {pair["name"]: pair["verdict"] for pair in pairs} == {
        "toy batch_size=1": "unchanged",
        "toy batch_size=2": "unchanged",
        "toy batch_size=4": "missing",
        "toy batch_size=8": "only in NEW",
    }
    assert compare(sweep(1), [])[0] == 1
    assert compare(steady(name="t5"), steady(name="bert"))[0] == 1


def test_pairing_survives_a_key_that_one_release_lacks(compare):
    sides = sweep(1, 2), sweep(2, 1, untyped={"later.top_k": 5})
    for base, new in (sides, sides[::-1]):
        code, pairs = compare(base, new)
        assert (code, [pair["verdict"] for pair in pairs]) == (0, ["unchanged"] * 2)
        assert list(pairs[0]["config_differences"]) == ["later.top_k"]


def test_a_run_that_failed_before_resolving_auto_finds_its_partner(compare):
    def early(size):
        result = make_result(status="model_fail_to_load", keys={"batch_size": size})
        result.config |= {"device": "auto", "precision": "auto"}
        result.environment = {}
        return result

    code, pairs = compare(sweep(1, 2), [*sweep(1), early(2)])
    assert (code, [pair["verdict"] for pair in pairs]) == (1, ["unchanged", "regressed"])
    code, pairs = compare([*sweep(1, 2), early(2)], sweep(1, 2))
    assert (code, sorted(pair["verdict"] for pair in pairs)) == (0, ["improved", "unchanged"])


def test_a_typed_precision_does_not_stand_in_for_another(compare):
    def at(*precisions):
        return [result for precision in precisions for result in steady(keys={"precision": precision})]

    assert [pair["verdict"] for pair in compare(at("fp32", "bf16"), at("fp32", "fp16"))[1]][-1] == "missing"


def test_other_hardware_and_versions_in_one_set_are_not_pooled(compare):
    def both(**more):
        return [*steady(1, device_name="A", **more), *steady(3, device_name="B", **more)]

    code, pairs = compare(both(), both(torch="2.14.0")[::-1])
    assert (code, [len(pair["new"]) for pair in pairs]) == (0, [3, 3])


def test_failures(compare):
    oom = make_result("big", status="OOM")
    assert compare([*steady(), oom], [*steady(), oom])[0] == 0
    assert compare([oom], [oom])[0] == 3
    assert compare(steady(), [*steady(), oom])[0] == 1
    code, (pair,) = compare(steady(), [*steady(), make_result(status="killed")])
    assert code == 1
    assert finding(pair, "status")["note"].startswith("1 of 4 launches: rank 1")


def test_runs_without_a_compiled_arm_or_without_arms(compare):
    def eager_only():
        return [make_result(eager_ms=ms, compiled_ms=None, status="unchecked") for ms in (99, 100, 101)]

    code, (pair,) = compare(eager_only(), eager_only())
    assert (code, list(pair["verdicts"].values())) == (0, ["unchanged", "unchanged", None, None, None])
    base, new = make_result(), make_result()
    base.eager = base.compiled = new.eager = new.compiled = None
    code, (pair,) = compare([base], [new])
    assert (code, pair["verdicts"]["speed"], pair["verdicts"]["accuracy"]) == (0, None, "unchanged")


@pytest.mark.parametrize(
    ("ttft_ms", "decoding", "code"), [(10, 500, 0), (15, 500, 1), (10, 400, 1), (5, 900, 0)]
)
def test_generation_is_judged_on_its_first_token_and_on_decoding(compare, ttft_ms, decoding, code):
    def generating(first_ms, rate):
        results = steady()
        for result, luck in zip(results, (0.999, 1, 1.001), strict=True):
            result.compiled.ttft_ms, result.compiled.decode_tokens_per_s = first_ms * luck, rate * luck
        return results

    assert compare(generating(10, 500), generating(ttft_ms, decoding))[0] == code


def test_across_compares_other_batch_sizes_by_throughput(compare):
    code, (pair,) = compare(steady(), steady(1.5, keys={"batch_size": 16}), "--across", "batch_size")
    assert code == 0
    assert finding(pair, "eager throughput")["change"] == pytest.approx(2 / 1.5 - 1)


def test_the_text_names_the_upgrade_and_stays_text(tmp_path, capsys):
    name = "[red]x\x1b[2J\n0 regressed"
    base = save(tmp_path / "base", *steady(name=name))
    new = save(tmp_path / "new", *steady(1.2, name=name, torch="2.14.0"))
    assert main(["compare", str(base), str(new)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["BASE -> NEW", "  torch: 2.13.0 -> 2.14.0"]
    assert lines[3] == "regressed: [red]x [2J 0 regressed (launches: 3 -> 3)"
    assert "100.00 ms -> 120.00 ms  +20.0%" in lines[4]
    assert lines[-1] == "1 regressed"


def test_every_unreadable_result_is_named(tmp_path, capsys):
    folder = save(tmp_path, *steady(), make_result())
    cut, newer, not_finite, _ = sorted(folder.glob("*/result.json"))
    cut.write_text(cut.read_text()[:200])
    newer.write_text(newer.read_text().replace('"schema_version": 1', '"schema_version": 99'))
    stored = json.loads(not_finite.read_text())
    stored["eager"]["step_ms"] = math.nan
    not_finite.write_text(json.dumps(stored))
    assert main(["compare", str(folder), str(folder)]) == 2
    error = capsys.readouterr().err
    assert f"{cut} is corrupt" in error
    assert f"{newer} has the newer format 99" in error
    assert f"{not_finite} is corrupt: eager.step_ms is nan" in error


def test_links_are_followed_once(tmp_path, capsys):
    runs = save(tmp_path / "runs", *steady())
    gathered = tmp_path / "gathered"
    gathered.mkdir()
    for name, target in (("a", runs), ("b", runs), ("loop", gathered)):
        (gathered / name).symlink_to(target)
    assert main(["compare", str(runs), str(gathered)]) == 0
    assert "launches: 3 -> 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "required: NEW"),
        (["runs", "absent"], "absent does not exist"),
        (["empty", "runs"], "no result.json in or below empty"),
        (["runs", "runs", "--tolerance", "nan"], "not a percentage"),
        (["runs", "runs", "--across", "paralel"], "Did you mean parallel?"),
    ],
)
def test_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "runs", make_result())
    (tmp_path / "empty").mkdir()
    assert main(["compare", *arguments]) == 2
    assert message in capsys.readouterr().err


launches = st.lists(st.floats(1e-3, 1e6), min_size=1, max_size=12)


@given(launches, launches)
def test_swapping_the_sides_inverts_the_ratio(base, new):
    there, back = launch_ratio(base, new, 0.05), launch_ratio(new, base, 0.05)
    assert there.low * (1 - 1e-9) <= there.value <= there.high * (1 + 1e-9)
    assert (there.value, there.low) == pytest.approx((1 / back.value, 1 / back.high))


@pytest.mark.parametrize("count", [1, 2, 3, 5, 10])
def test_the_interval_holds_the_truth_19_times_in_20(count):
    chance = random.Random(count)

    def side(scale):
        return [scale * chance.lognormvariate(0, 0.05) for _ in range(count)]

    ratios = [launch_ratio(side(1), side(1.2), 0.05) for _ in range(2000)]
    assert 0.93 < sum(ratio.low < 1.2 < ratio.high for ratio in ratios) / 2000 < 0.975


def test_launches_needed_agrees_with_the_tables():
    # A two-sided t test at 5% with 90% power needs 23 a side for one standard deviation, and 7 for two.
    assert [launches_needed(math.log(1.2) / size, 0.2) for size in (1, 2)] == pytest.approx([23, 7], abs=1)
