"""`distbench sweep` and `distbench run`: the grid, resuming, and the table."""

import json
import os
import signal
import time
from argparse import Namespace
from pathlib import Path

import pytest
from launches import DISTBENCH, FAULTY, ONE_PROCESS, Launch, read_record, run_together, selected, wait_for

from distbench import cli
from distbench.config.compose import choices, load_config
from distbench.config.grid import expand, named_sweeps, read_settings
from distbench.guard.job import first_record
from distbench.jobs.points import compose_points, place_points
from distbench.jobs.ranking import print_ranking
from distbench.results.record import Arm, Failure
from distbench.results.store import save_result
from distbench.workload.digests import find_digests

NO_FILES = Namespace(config_dir=None, config_name="config")


def grid_of(*overrides, config_dir=None):
    return expand(read_settings(overrides), config_dir, repeats=1)


def points_of(root, *overrides, repeats=1):
    return place_points(compose_points(grid_of("model=toy", *overrides), NO_FILES), root, repeats)


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("seed=3,1", ["3", "1"]),
        ("seed=range(1,6,2)", ["1", "3", "5"]),
        ("seed=sort(choice(2,1))", ["1", "2"]),
        ("model.wrap=[A,B]", ["[A,B]"]),
        ("model.wrap=[A,B],root", ["[A,B]", "root"]),
        ("parallel=glob(fsdp*)", ["fsdp", "fsdp1"]),
        ("data=a b.txt,c.txt", ["a b.txt", "c.txt"]),
        ("data='a,b.txt'", ["'a,b.txt'"]),
        ("data=notes (é).txt", ["notes (é).txt"]),
        ("output_dir=a,b", ["a,b"]),
    ],
)
def test_hydras_sweep_grammar(override, values):
    assert grid_of(override) == [{override.partition("=")[0]: value} for value in values]


def test_named_sweeps_hold_valid_points_and_yield_to_the_command_line():
    for name in named_sweeps():
        grid = grid_of(f"sweep={name}")
        assert len(compose_points(grid, NO_FILES)) == len(grid) > 1
    catalogue = {settings["model"] for settings in grid_of("sweep=catalogue") + grid_of("sweep=torchbench")}
    assert catalogue == set(choices("model")) - {"hf", "custom"}
    assert grid_of("sweep=scaling", "nproc=1,2") == [{"nproc": "1"}, {"nproc": "2"}]


def test_a_sweep_file_of_ones_own_may_come_from_windows(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / "mine.yml").write_text("grids:\r\n- seed: 1, 2\r\n- profile: true\r\n", "utf-16")
    assert grid_of("sweep=mine", config_dir=str(tmp_path)) == [
        {"seed": "1"},
        {"seed": "2"},
        {"profile": "true"},
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "seed=range(0,1000000000000)"], "limit of 10,000"),
        (["sweep", "seed=shuffle(range(0,1000000000000))"], "limit of 10,000"),
        (["sweep", "seed=range(0,101)", "steps=range(1,11)", "repeats=10"], "limit of 10,000"),
        (["sweep", "seed=range(0,5,0)"], "step of 0"),
        (["sweep", "seed=range(5,0)"], "has no values"),
        (["sweep", "learning_rate=interval(0,1)"], "no end of values"),
        (["sweep", "batch_size=1,0"], "at batch_size=0: "),
        (["sweep", "nproc=1,x"], "nproc=x: it must be a whole number"),
        (["sweep", "sweep=shardin"], "Did you mean sharding?"),
        (["sweep", "nodes=1,2"], "distbench submit"),
        (["run", "seed=1,2"], "distbench sweep"),
        (["run", "nproc=1,2"], "distbench sweep"),
        (["run", "repeats=0"], "repeats=0: it must be a whole number"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, message, tmp_path, capsys):
    start = time.process_time()
    assert cli.main([*arguments, f"output_dir={tmp_path / 'out'}"]) == 2
    assert time.process_time() - start < 5
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_multirun_points_to_sweep(tmp_path):
    launch = Launch(tmp_path, *ONE_PROCESS, "--multirun", "seed=1,2").finish()
    assert launch.code == 2
    assert "distbench sweep" in launch.output


def test_a_folder_stays_with_what_it_measured(tmp_path):
    [first] = points_of(tmp_path, "seed=1", "timeout=5")
    first.folder.mkdir()
    grown = points_of(tmp_path, "timeout=50", "seed=2,1,1", repeats=2)
    assert [point.folder == first.folder for point in grown] == [False, True, False, False]
    assert len({point.folder for point in grown}) == 4
    assert {point.config.wandb.group for point in grown} == {first.config.wandb.group}
    for other in ("steps=3", "nproc=2", "model.config.width=8"):
        assert points_of(tmp_path, "seed=1", other)[0].folder != first.folder


@pytest.mark.parametrize("root", ["a ${b} [c]", "'quoted'", r"back\${slash}"])
def test_ranks_read_the_config_that_the_sweep_checked(root):
    for point in points_of(Path(root), "optimizer=sgd,adamw"):
        assert load_config(point.arguments) == point.config


def store(point, tokens_per_s, status="pass", threads=1, digests=()):
    result = first_record(point.config, point.arguments, point.world_size)
    result.environment |= {"devices": ["a CPU"] * point.nproc, "threads": threads}
    result.digests = dict(digests)
    result.eager = Arm(step_ms=999.0, tokens_per_s=1.0, sequences_per_s=0.1)
    result.compiled = Arm(step_ms=10.0, tokens_per_s=tokens_per_s, sequences_per_s=tokens_per_s / 10)
    result.status, result.error = status, None if status == "pass" else Failure(1, "[red]\x1b[2Jfull")
    point.folder.mkdir()
    save_result(point.folder, result)


def table_rows(output):
    return [line.split() for line in output.splitlines() if "nproc=" in line and ":" not in line]


def test_the_table_ranks_good_runs_and_scales_only_like_with_like(tmp_path, capsys):
    points = points_of(tmp_path, "device=cpu", "seed=0,1", "nproc=1,2,4")
    store(points[0], 100)
    store(points[1], 150)
    store(points[2], 900, "OOM")
    store(points[3], 70)
    store(points[4], 120, threads=2)
    assert not print_ranking(points, tmp_path)
    output = capsys.readouterr().out
    assert [" ".join(row) for row in table_rows(output)] == [
        "1 seed=0 nproc=2 pass 2 150.0 10.0 75%",
        "2 seed=1 nproc=2 pass 2 120.0 10.0 -",
        "3 seed=0 nproc=1 pass 1 100.0 10.0 100%",
        "4 seed=1 nproc=1 pass 1 70.0 10.0 -",
        "- seed=0 nproc=4 OOM 4 - - -",
        "- seed=1 nproc=4 not run 4 - - -",
    ]
    assert "seed=0 nproc=4: OOM on rank 1: [red] [2Jfull" in output


def test_repeats_give_their_median(tmp_path, capsys):
    points = points_of(tmp_path, "nproc=1", repeats=4)
    for point, rate in zip(points, (100, 400, 110), strict=False):
        store(point, rate)
    store(points[3], 900, "invalid")
    print_ranking(points, tmp_path)
    assert "1 model=toy 3 pass, 1 invalid 1 110.0 10.0" in " ".join(capsys.readouterr().out.split())


def records_in(folder):
    """By their fault, each with the moment it was written."""
    found = {}
    for path in folder.glob("out/*/result.json"):
        record = read_record(path.parent)
        found[record["config"]["model"]["config"]["fault"]] = record | {"written": path.stat().st_mtime_ns}
    return found


def interrupted_and_resumed(folder):
    sweep = (*DISTBENCH, "sweep", *FAULTY, "nproc=1", "model.config.fault=raise,wait_once", "output_dir=out")
    first = Launch(folder, *sweep)
    wait_for(lambda: (folder / "waited").exists() or first.process.poll() is not None)
    rival = Launch(folder / "rival", *sweep, f"output_dir={folder / 'out'}").finish()
    os.killpg(first.process.pid, signal.SIGINT)
    stages = [(first.finish(), records_in(folder))]
    for more in ((), ("--retry",)):
        stages.append((Launch(folder, *sweep, *more).finish(), records_in(folder)))
    return rival, stages


def scaled(folder):
    arguments = (*FAULTY, "steps=2", "nproc=1,2", "wandb.mode=offline", "output_dir=out")
    return Launch(folder, *DISTBENCH, "sweep", *arguments).finish()


def repeated(folder):
    return Launch(folder, *DISTBENCH, "run", *FAULTY, "steps=2", "parallel=none", "repeats=2").finish()


def refused(folder):
    return Launch(
        folder, *DISTBENCH, "sweep", *FAULTY, "parallel=fsdp,hsdp", "nproc=3", "output_dir=out"
    ).finish()


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    scenarios = {each.__name__: each for each in (interrupted_and_resumed, scaled, repeated, refused)}
    return run_together(selected(scenarios, request), tmp_path_factory.mktemp("sweeps"), at_once=3)


@pytest.mark.parametrize("name", ["interrupted_and_resumed"])
def test_a_sweep_outlives_a_failure_resumes_and_retries(outcome, name):
    rival, ((interrupted, before), (resumed, after), (retried, last)) = outcome(name)
    assert (before["raise"]["status"], before["wait_once"]["status"]) == ("eager_fail_to_run", "killed")
    assert "to resume" in interrupted.output
    assert (rival.code, "another sweep is running" in rival.output) == (2, True)
    assert after["raise"] == before["raise"]
    assert after["wait_once"]["status"] == "unchecked"
    assert last["wait_once"] == after["wait_once"]
    assert last["raise"]["written"] > after["raise"]["written"]
    attempts = sorted(retried.folder.glob("out/*/attempt-1.json"))
    assert [json.loads(path.read_text())["status"] for path in attempts] == ["eager_fail_to_run", "killed"]
    assert [(launch.code, launch.left) for launch in (interrupted, resumed, retried)] == [(1, [])] * 3


@pytest.mark.parametrize("name", ["scaled"])
def test_a_sweep_over_nproc_shows_scaling_and_shares_one_wandb_group(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    one, two = (read_record(path.parent) for path in sorted(launch.folder.glob("out/*/result.json")))
    assert (one["sharding"]["world_size"], two["sharding"]["world_size"]) == (1, 2)
    efficiency = one["eager"]["step_ms"] / two["eager"]["step_ms"]
    shown = {row[1]: row[-1] for row in table_rows(launch.output) if row[0].isdecimal()}
    assert shown == {"nproc=1": "100%", "nproc=2": f"{efficiency:.0%}"}
    assert one["config"]["wandb"]["group"] == two["config"]["wandb"]["group"] is not None
    assert one["wandb"]["id"] != two["wandb"]["id"]


@pytest.mark.parametrize("name", ["repeated"])
def test_repeats_are_separate_launches_of_one_config(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    [root] = (launch.folder / "outputs").iterdir()
    first, second = (read_record(root / f"repeat-{number}") for number in (1, 2))
    assert first["owner"]["pid"] != second["owner"]["pid"]
    assert {key for key in first["config"] if first["config"][key] != second["config"][key]} == {
        "output_dir",
        "wandb",
    }
    assert first["eager"]["losses"] == second["eager"]["losses"]


@pytest.mark.parametrize("name", ["refused"])
def test_no_point_starts_if_a_later_one_cannot_work(outcome, name):
    launch = outcome(name)
    assert launch.code == 2
    assert "distbench: at parallel=hsdp: parallel=hsdp cannot split 3 rank(s)" in launch.output
    assert not (launch.folder / "out").exists()


def test_a_resumed_sweep_warns_that_its_data_has_changed(tmp_path, capsys):
    text = tmp_path / "book.txt"
    text.write_text("one edition")
    keys = ("model=llama", f"data={text}", "device=cpu", "nproc=1", "seed=0,1")
    points = points_of(tmp_path, *keys)
    for point in points:
        store(point, 100, digests=find_digests(point.config))
    text.write_text("another edition")
    store(points_of(tmp_path, *keys[:-1], "seed=2")[0], 100, digests=find_digests(points[0].config))
    assert cli.main(["sweep", *keys[:-1], "seed=0,1,2", f"output_dir={tmp_path}", "--dry-run"]) == 0
    warning, rest = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: the digest of data has changed since 2 finished point(s) ran")
    assert rest == "0 of 3 point(s) would run"
