"""`compare` on what a median or a name can hide: failed repeats, other work, stalls and the loss."""

import shutil
from copy import deepcopy
from dataclasses import asdict

import pytest
from comparing import comparer, edited, finding, repeats, steady, sweep
from made_results import MIB, make_result, save
from paths import FIXTURES

from distbench.cli import main
from distbench.config.compose import load_config
from distbench.results import load_result
from distbench.results.record import Quality


@pytest.fixture
def compare(tmp_path, capsys):
    return comparer(tmp_path, capsys)


def ending(statuses, **more):
    return [make_result("flaky", status=status, **more) for status in statuses.split()]


@pytest.mark.parametrize(
    ("base", "new", "verdict", "code"),
    [
        ("killed pass pass pass pass", "killed killed killed killed killed", "regressed", 1),
        ("killed pass pass pass pass", "killed" + " fail_accuracy" * 4, "regressed", 1),
        ("killed pass pass pass pass", "killed killed killed pass pass", "regressed", 1),
        ("killed pass pass pass pass", "pass pass OOM pass pass", "regressed", 1),
        ("killed pass pass pass pass", "killed", "regressed", 1),
        ("fail_accuracy fail_accuracy fail_accuracy", "fail_accuracy killed killed", "regressed", 1),
        ("OOM OOM invalid", "OOM invalid invalid", "regressed", 1),
        ("running pass pass", "running pass pass", "regressed", 1),
        ("killed pass pass pass pass", "killed pass pass", "inconclusive", 3),
        ("killed pass pass pass pass", "unchecked unchecked unchecked", "not comparable", 3),
        ("killed pass pass", "killed unchecked unchecked", "not comparable", 3),
        ("unchecked pass pass", "unchecked unchecked unchecked", "not comparable", 3),
        ("running", "pass", "not comparable", 3),
        ("killed pass pass pass pass", "pass pass pass pass killed", "still failing", 0),
        ("OOM killed", "killed OOM", "still failing", 0),
        ("killed pass pass", "pass pass pass", "improved", 0),
    ],
)
def test_every_repeat_is_judged_beside_an_unchanged_pair(compare, base, new, verdict, code):
    got, pairs = compare([*steady(), *ending(base)], [*steady(), *ending(new)])
    assert (got, {pair["name"]: pair["verdict"] for pair in pairs}) == (
        code,
        {"toy": "unchanged", "flaky": verdict},
    )


def test_each_way_of_failing_is_counted_and_has_its_own_cause(compare):
    new = [*ending("killed", message="SIGKILL"), *ending("OOM OOM pass", message="no room")]
    found = finding(compare(ending("pass"), new)[1][0], "status")
    assert found["new"] == "1 pass + 1 killed + 2 OOM"
    assert found["note"] == (
        "OOM in 2 of 4 launches: rank 1, while warming up: no room; "
        "killed in 1 of 4 launches: rank 1, while warming up: SIGKILL"
    )


def test_a_weaker_check_is_named_and_cannot_clear_a_failed_one(compare):
    new = steady()
    new[1].accuracy.scope = "reduced"
    code, (pair,) = compare(steady(), new)
    found = finding(pair, "scope of the check")
    assert (code, found["base"], found["new"]) == (0, "full", "reduced")
    assert compare(steady(status="fail_accuracy"), edited(steady(), accuracy__scope="reduced"))[0] == 3


@pytest.mark.parametrize(
    ("change", "reason", "across"),
    [
        ({"digests": {"data": "b", "weights": "w"}}, "the text of the data file", "digests.data"),
        ({"digests": {"data": "a", "weights": "v"}}, "the pretrained weights", "digests.weights"),
        ({"model__trainable_parameters": 10}, "trainable parameters", "model.trainable_parameters"),
        ({"model__idle_parameters": 10}, "parameters that never run", "model.idle_parameters"),
        ({"levers": ["fused_optimizer"]}, "chunked_loss stopped acting", "levers"),
    ],
)
@pytest.mark.parametrize("sizes", [(1,), (1, 2)])
def test_other_work_under_the_same_config_is_not_comparable(compare, change, reason, across, sizes):
    same = {
        "digests": {"data": "a", "weights": "w"},
        "model__trainable_parameters": 1000,
        "model__idle_parameters": 0,
        "levers": ["chunked_loss", "fused_optimizer"],
    }
    base, new = edited(sweep(*sizes), **same), edited(sweep(*sizes), **same | change)
    code, pairs = compare(base, new)
    assert (code, [pair["verdict"] for pair in pairs]) == (3, ["not comparable"] * len(sizes))
    note = finding(pairs[0], across)["note"]
    assert reason in note and note.endswith(f"--across {across}")
    assert compare(base, new, "--across", across)[0] == 0
    assert compare(base, new, "--across", "model.eager_random")[0] == 3


def test_a_key_that_may_differ_excuses_only_what_follows_from_it(compare):
    def run(data, digest, weights):
        return steady(keys={"data": data}, digests={"data": digest, "weights": weights})

    assert compare(run("a.txt", "a", "w"), run("b.txt", "b", "w"), "--across", "data")[0] == 0
    assert compare(run("a.txt", "a", "w"), run("b.txt", "b", "v"), "--across", "data")[0] == 3


def test_a_lost_lever_leaves_its_cost_to_be_judged(compare):
    assert compare(edited(steady(), levers=["chunked_loss"]), steady(1.3))[0] == 1
    assert compare(steady(), edited(steady(), levers=["chunked_loss"]))[0] == 0


def test_the_recipe_of_an_earlier_release_is_told_apart(compare):
    def tuned(factor, *levers):
        results = edited(steady(factor), levers=list(levers))
        for result in results:
            result.config |= {"recipe": "tuned", "tuned": dict.fromkeys(levers) | {"others": True}}
        return results

    released, now = tuned(1, "chunked_loss"), tuned(0.7, "chunked_loss", "keep_gathered")
    code, (pair,) = compare(released, now)
    assert (code, [each["note"] for each in pair["findings"] if each["figure"] == "levers"]) == (
        0,
        ["keep_gathered began to act"],
    )
    pairs = compare(now, [*released[:2], *now[:3]])[1]
    assert {pair["name"]: len(pair["new"]) for pair in pairs} == {
        "toy recipe_levers=1": 2,
        "toy recipe_levers=2": 3,
    }


def test_repeats_on_a_changed_file_are_not_pooled(compare):
    new = [*steady(digests={"data": "a"}), *steady(0.5, digests={"data": "b"})]
    code, pairs = compare(steady(digests={"data": "a"}), new)
    assert (code, {pair["name"]: pair["verdict"] for pair in pairs}) == (
        3,
        {"toy digests.data=a": "unchanged", "toy digests.data=b": "not comparable"},
    )
    code, (pair,) = compare(steady(digests={"data": "a"}), [*new[:3], make_result(status="killed")])
    assert (code, len(pair["new"])) == (1, 4)


@pytest.mark.parametrize("sizes", [(1,), (1, 2)])
@pytest.mark.parametrize(
    ("added", "code"),
    [
        ({"untyped": {"model.config.dropout": 0.1}}, 3),
        ({"keys": {"later.top_k": 5}}, 3),
        ({"untyped": {"recipe": "tuned"}}, 3),
        ({"untyped": {"tuned.others": False}}, 3),
        ({"keys": {"recipe": "stock", "tuned.others": True}}, 0),
    ],
)
def test_a_key_that_one_side_lacks_is_other_work_unless_it_has_its_default(compare, added, code, sizes):
    older = sweep(*sizes)
    for result in older:
        del result.config["recipe"], result.config["tuned"]
    assert compare(older, sweep(*sizes, **added))[0] == code
    assert compare(sweep(*sizes, **added), older)[0] == code


def test_a_variant_that_base_could_not_ask_for_is_only_in_new(compare):
    code, pairs = compare(steady(), [*steady(), *steady(3, keys={"later.top_k": 5})])
    assert (code, [pair["verdict"] for pair in pairs]) == (0, ["only in NEW", "unchanged"])


def test_a_result_of_the_first_release_compares_with_one_of_this(compare):
    old = load_result(FIXTURES / "result_v1.json")
    new = deepcopy(old)
    new.config = asdict(load_config([*old.arguments, "device=cpu", "precision=fp32"]))
    new.digests, new.model.idle_parameters = {"data": "a"}, 0
    new.model.changes.append("one more")
    code, (pair,) = compare([old], [new])
    assert (code, pair["verdict"]) == (0, "unchanged")
    assert finding(pair, "digests")["note"].startswith("BASE has none")


def test_steps_without_tokens_compare_by_sequences_across_batch_sizes(compare):
    def uncounted(scale=1.0, **keys):
        fields = (f"{arm}__tokens_per_{unit}" for arm in ("eager", "compiled") for unit in ("step", "s"))
        return edited(steady(scale, keys=keys), **dict.fromkeys(fields))

    code, (pair,) = compare(uncounted(batch_size=16), uncounted(0.5, batch_size=2), "--across", "batch_size")
    found = finding(pair, "eager throughput")
    assert (code, found["unit"], found["change"]) == (1, "sequences/s", pytest.approx(-0.75))
    assert compare(uncounted(), uncounted(2, batch_size=32), "--across", "batch_size")[0] == 0
    assert compare(uncounted(), uncounted(0.5, seq_len=8), "--across", "seq_len")[0] == 3


def test_a_side_that_lies_within_the_other_is_not_counted_twice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "out" / "before", *steady())
    assert main(["compare", "out/before", "out"]) == 1
    assert capsys.readouterr().out.endswith("1 missing\n")
    assert main(["compare", "out", "out/before"]) == 2
    save(tmp_path / "out" / "after", *steady(1.2))
    shutil.copytree("out/before", "copy")
    for sides, code in ((("out/before", "out"), 1), (("copy", "out"), 1), (("out", "out/after"), 1)):
        assert main(["compare", *sides]) == code
        assert "regressed: toy (launches: 3 -> 3)" in capsys.readouterr().out


def test_an_upgraded_point_is_judged_although_new_also_holds_it_as_it_was(compare):
    code, pairs = compare(steady(), [*steady(), *steady(1.2, torch="2.14.0")])
    assert (code, [pair["verdict"] for pair in pairs]) == (1, ["unchanged", "regressed"])


def stalling(results, steps, factor):
    """The slowest steps are the ones that stall, so that the median stays."""
    for result in results:
        samples = sorted(result.compiled.samples_ms)
        result.compiled.samples_ms = samples[:-steps] + [factor * ms for ms in samples[-steps:]]
    return results


@pytest.mark.parametrize("scales", [(1,), (0.995, 1, 1.005)])
def test_steps_that_stall_regress_although_the_median_stays(compare, scales):
    code, (pair,) = compare(repeats(*scales), stalling(repeats(*scales), 4, 10))
    found = finding(pair, "compiled mean step")
    assert (code, found["change"]) == (1, pytest.approx(3.6, abs=0.05))
    assert "4 of 10 steps took 10.1 times the median" in found["note"]


def test_slow_steps_count_only_if_most_launches_have_them_and_base_had_none(compare):
    assert compare(steady(), stalling(steady(), 4, 1.5))[0] == 1
    assert compare(repeats(1), stalling(repeats(1), 1, 10))[0] == 3
    for base, new in (
        (steady(), [*repeats(0.995, 1), *stalling(repeats(1.005), 4, 10)]),
        (stalling(steady(), 4, 10), stalling(steady(), 4, 10)),
    ):
        code, (pair,) = compare(base, new)
        assert (code, finding(pair, "compiled mean step")["gates"]) == (0, False)


def test_a_peak_that_only_some_launches_reach_is_not_unchanged(compare):
    code, (pair,) = compare(steady(), [*repeats(0.995, 1), *repeats(1.005, memory=2000 * MIB)])
    assert (code, pair["verdicts"]["memory"]) == (3, "inconclusive")


FALLING = [6.0, 5.6, 5.2, 4.8, 4.4, 4.0]
EXPLODING = [6.0, 7.0, 12.0, 40.0, 300.0, 9000.0]


def learning(losses, last=4.0, **more):
    return edited(
        steady(**more), eager__losses=losses, compiled__losses=losses, quality=Quality(losses[0], last)
    )


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ({"losses": [1.03 * loss for loss in FALLING]}, 0),
        ({"losses": EXPLODING}, 1),
        ({"losses": [6.0] * 6}, 1),
        ({"losses": [*FALLING[:-1], None]}, 1),
        ({"losses": FALLING, "last": 50.0}, 1),
        ({"losses": FALLING, "last": None}, 3),
        ({"losses": [6.0, 3.0, 1.0, 0.1, 0.0, 0.0]}, 3),
        ({"losses": EXPLODING, "keys": {"seed": 1}}, 3),
        ({"losses": [6.0, 9.0, 3.0, 7.0, 9.0, 5.0], "keys": {"seed": 1}}, 0),
        ({"losses": [1.3 * loss for loss in FALLING]}, 0),  # other random weights
        ({"losses": [10 * loss for loss in FALLING]}, 3),
    ],
)
def test_the_loss_is_held_against_that_of_base(compare, new, code):
    assert compare(learning(FALLING), learning(**new))[0] == code
    assert compare(learning(FALLING), learning(**new), "--across", "loss")[0] == 0


def test_losses_are_compared_over_the_steps_that_both_sides_have(compare):
    longer = [*FALLING, *[0.1] * 30]
    assert compare(learning(FALLING), learning(longer, last=0.1))[0] == 0
    assert compare(learning(FALLING), learning([6.0] * 6 + longer[6:], last=0.1))[0] == 1


def test_an_automatic_batch_pairs_with_its_own_failure(compare):
    def asked(size, **more):
        return edited(steady(untyped={"batch_size": size}, **more), arguments=["batch_size=auto"])

    other = steady(keys={"batch_size": 2})
    code, pairs = compare([*asked(64), *other], [*asked("auto", status="OOM"), *other])
    assert (code, sorted(pair["verdict"] for pair in pairs)) == (1, ["regressed", "unchanged"])
    code, pairs = compare([*asked(64), *other], [*asked(32), *other])
    assert (code, sorted(pair["verdict"] for pair in pairs)) == (3, ["not comparable", "unchanged"])


def test_pretrained_weights_must_keep_their_loss_from_the_start(compare):
    keys = {"model.pretrained": True}
    assert (
        compare(learning(FALLING, keys=keys), learning([1.3 * loss for loss in FALLING], keys=keys))[0] == 1
    )


def test_a_loss_that_diverges_on_both_sides_is_named(compare):
    code, (pair,) = compare(learning(EXPLODING), learning(EXPLODING))
    assert (code, finding(pair, "loss")["note"]) == (
        0,
        "as in BASE, the loss of the eager steps rose from 6 to 9e+03",
    )
