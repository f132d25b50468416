"""`compare` and `check` tell meshes apart."""

import json

import pytest
from comparing import comparer, edited, finding
from made_results import meshed, save
from reporting import report

from distbench.cli import main
from distbench.results.record import Quality


@pytest.fixture
def compare(tmp_path, capsys):
    return comparer(tmp_path, capsys)


def launches(loss=1.0, **more):
    results = [meshed(eager_ms=100 * each, compiled_ms=80 * each, **more) for each in (0.995, 1, 1.005)]
    return edited(results, eager__losses=[loss] * 10, compiled__losses=[loss] * 10, quality=Quality(1.0))


@pytest.mark.parametrize("axis", ["tensor", "context", "expert"])
def test_another_mesh_is_not_comparable_and_both_are_named(compare, axis):
    code, [pair] = compare(launches(), launches(**{axis: 2}))
    assert (code, pair["verdict"]) == (3, "not comparable")
    assert finding(pair, "eager peak memory")["note"].endswith(f"add --across parallel.{axis}")
    mesh = finding(pair, "mesh")
    assert (mesh["base"], f"{axis} 2" in mesh["new"]) == ("dp_shard 4", True)


def test_each_mesh_pairs_with_its_own(compare):
    base = [*launches(), *launches(tensor=2), *launches(context=2)]
    code, pairs = compare(base, [*launches(context=2), *launches()])
    verdicts = {pair["name"].removeprefix("toy "): pair["verdict"] for pair in pairs}
    assert (code, verdicts) == (
        1,
        {
            "parallel.tensor=1 parallel.context=1": "unchanged",
            "parallel.tensor=1 parallel.context=2": "unchanged",
            "parallel.tensor=2 parallel.context=1": "missing",
        },
    )


def test_an_equal_step_of_half_the_rows_is_half_the_speed(compare):
    code, [pair] = compare(launches(), launches(tensor=2), "--across", "parallel")
    found = finding(pair, "eager throughput")
    assert (code, found["verdict"], found["new"] / found["base"]) == (1, "regressed", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("mesh", "same_batches"),
    [
        ({"tensor": 2}, False),
        ({"context": 2}, False),
        ({"ranks": 8}, False),
        ({"ranks": 16, "tensor": 2}, False),
        ({"expert": 2}, True),
        ({"ranks": 8, "tensor": 2}, True),
        ({"ranks": 16, "tensor": 2, "context": 2}, True),
    ],
)
def test_losses_compare_exactly_where_the_data_parallel_ranks_are_equal(compare, mesh, same_batches):
    _, [pair] = compare(launches(), launches(loss=1.5, **mesh), "--across", "parallel,world_size")
    losses = [each["verdict"] for each in pair["findings"] if each["figure"] == "eager loss"]
    assert losses == ["regressed"] * same_batches


def test_forced_balance_is_other_work_even_across_parallel(compare):
    forced = launches(expert=2, keys={"routing": "balanced"})
    code, [pair] = compare(launches(), forced, "--across", "parallel")
    assert (code, finding(pair, "eager median step")["note"].split()[-1]) == (3, "routing")


def test_a_live_mesh_that_changed_under_the_same_keys_holds_the_gate_up(compare):
    lost = edited(launches(tensor=2), sharding__loss_parallel=False)
    code, [pair] = compare(launches(tensor=2), lost)
    assert (code, finding(pair, "mesh")["new"]) == (3, "dp_shard 2 x tensor 2, with sequence parallelism")
    assert compare(launches(tensor=2), lost, "--across", "mesh")[0] == 0


def test_a_pattern_that_a_models_plan_has_gained_is_a_change_only_under_tensor(compare):
    def side(tensor, **plan):
        return launches(tensor=tensor, untyped={"model.tensor_plan": plan})

    assert compare(side(1), side(1, up="colwise"))[0] == 0
    code, [pair] = compare(side(2), side(2, up="colwise"))
    assert (code, pair["config_differences"]) == (3, {"model.tensor_plan": ["{}", "{up:colwise}"]})


def test_a_result_from_before_the_degrees_is_a_plain_one(tmp_path):
    base = save(tmp_path / "base", *launches())
    for path in base.rglob("result.json"):
        stored = json.loads(path.read_text())
        del stored["config"]["routing"], stored["config"]["model"]["tensor_plan"], stored["expert_load"]
        for key in ("tensor", "context", "expert", "sequence"):
            del stored["config"]["parallel"][key]
        for key in ("axes", "axis_bytes", "sequence_parallel", "loss_parallel"):
            del stored["sharding"][key]
        path.write_text(json.dumps(stored))
    assert main(["compare", str(base), str(save(tmp_path / "plain", *launches()))]) == 0
    assert main(["compare", str(base), str(save(tmp_path / "split", *launches(expert=2)))]) == 3


def check(folder, text, results, *options):
    (folder / "mine.csv").write_text(text)
    runs = folder / "runs" if (folder / "runs").exists() else save(folder / "runs", *results)
    return main(["check", str(runs), "--expected", str(folder / "mine.csv"), *options])


@pytest.mark.parametrize(
    ("name", "more", "nearest"),
    [
        ("toy", {"tensor": 2}, "parallel.tensor 2, not 1"),
        ("toy parallel=fsdp", {"keys": {"routing": "balanced"}}, "routing balanced, not learned"),
        ("toy parallel.tensor=2", {"tensor": 2, "expert": 2}, "parallel.expert 2, not 1"),
        ("toy parallel.tensor=2", {"tensor": 4}, "no result for line 2"),
        ("toy parallel.tensor=2", {}, "no result for line 2"),
    ],
)
def test_a_row_is_met_only_by_the_mesh_that_it_names(tmp_path, capsys, name, more, nearest):
    assert check(tmp_path, f"name,accuracy\n{name},pass\n", [meshed(**more)]) == 1
    assert nearest in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "added"),
    [
        ("name,accuracy,graph_breaks\ntoy,pass,0\n", "toy parallel.expert=2,pass,10\n"),
        (
            "toy,inductor,float32,static,default,1.25\n",
            "toy parallel.expert=2,inductor,float32,static,default,0.5\n",
        ),
    ],
)
def test_a_mesh_gets_a_row_of_its_own_and_leaves_the_plain_limits_alone(tmp_path, text, added):
    results = [meshed(), meshed(expert=2, breaks=10, compiled_ms=200)]
    assert check(tmp_path, text, results, "--update") == 0
    assert (tmp_path / "mine.csv").read_text() == text + added
    assert check(tmp_path, text + added, results) == 0


def test_the_files_of_a_report_hold_for_its_own_meshes(tmp_path, capsys):
    out = report(tmp_path, meshed(tensor=2), meshed(tensor=2, context=2, keys={"routing": "balanced"}))
    assert main(["check", str(tmp_path / "runs"), "--expected", str(out / "performance.csv")]) == 0
    assert capsys.readouterr().out.endswith("\n2 pass\n")


def test_a_column_of_degrees_is_refused_with_the_way_to_name_them(tmp_path, capsys):
    assert check(tmp_path, "name,accuracy,parallel.tensor\ntoy,pass,2\n", [meshed(tensor=2)]) == 2
    assert "would choose no result" in capsys.readouterr().err
