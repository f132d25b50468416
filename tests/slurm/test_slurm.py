"""`distbench submit` and the sbatch file, on a real SLURM."""

import json
import os
import subprocess
import sys
import zipfile
from functools import partial

import pytest
from launches import (
    DISTBENCH,
    FAULTY,
    Launch,
    fault,
    processes_in,
    read_record,
    run_together,
    selected,
    wait_for,
)
from paths import CHECKOUT, SUPPORT
from slurm_cluster import two_nodes, why_unavailable

from distbench.jobs.sbatch import sbatch_file

AWKWARD = 'a b "c" [d] $(touch ran) `touch ran` $$ $local_rank ; * é'
FOLDER = "out %j $(touch ran) 'x'"


def submit(cluster, folder, *arguments, **environment):
    command = (*cluster.prefix, *DISTBENCH, "submit", *FAULTY, "cpus_per_node=1", *arguments)
    launch = Launch(folder, *command, DISTBENCH_CACHE=str(folder / "cache"), **environment).finish_alone()
    launch.job = launch.output.splitlines()[-1]
    return launch


def by_hand(cluster, folder, nodes, *arguments):
    sbatch = (*cluster.prefix, "sbatch", "--parsable", f"--nodes={nodes}", str(sbatch_file()))
    launch = Launch(folder, *sbatch, *FAULTY, *arguments, DISTBENCH_PYTHON=sys.executable).finish_alone()
    launch.job = launch.output.strip()
    launch.out = folder / "outputs" / f"slurm-{launch.job}"
    return launch


def install_wheel(target):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={target}"]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    [wheel] = target.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(target)


def two_node_job(cluster, folder):
    folder.mkdir()
    install_wheel(folder / "site")
    (folder / "set up.sh").write_text('export FROM_SETUP="$#:$SLURM_JOB_ID$UNSET"\n')
    options = ("nodes=2", "gpus_per_node=1", "partition=bench", "time=20", "setup=set up.sh")
    overrides = ("accuracy=true", "steps=2", f"model.config.note='{AWKWARD}'", f"output_dir={FOLDER}")
    launch = submit(cluster, folder, *options, *overrides, PYTHONPATH=f"{folder / 'site'}:{SUPPORT}")
    assert launch.code == 0, launch.output
    launch.facts = cluster.facts(launch.job)
    cluster.await_job(launch.job)
    return launch


def array(cluster, folder):
    arguments = ("nodes=1", "gpus_per_node=0", "model.config.fault=none,raise", "output_dir=out")
    launch = submit(cluster, folder, *arguments)
    assert launch.code == 0, launch.output
    cluster.await_job(launch.job)
    return launch, submit(cluster, folder, *arguments)


def cancelled(cluster, folder):
    launch = by_hand(cluster, folder, 2, *fault("sleep", 1), "wandb.mode=offline")
    wait_for((folder / "fault-rank1").exists)
    cluster.ask("scancel", launch.job)
    cluster.await_job(launch.job)
    return launch


def second_node_dies(cluster, folder):
    launch = by_hand(cluster, folder, 2, *fault("die", 1))
    cluster.await_job(launch.job)
    return launch


def requeued(cluster, folder):
    launch = by_hand(cluster, folder, 1, *fault("wait_once"))
    wait_for((folder / "waited").exists)
    for _ in ("while it runs", "after it has finished"):
        cluster.ask("scontrol", "requeue", launch.job)
        cluster.await_job(launch.job)
    return launch


def tuning(cluster, folder):
    fixed = ("checkpointing=none", "recipe=stock", "model.wrap=auto", "parallel.reshard_after_forward=true")
    keys = ("model=toy", "compile=none", "wandb.mode=disabled", "batch_size=2", "output_dir=out", *fixed)
    nodes = ("nodes=2", "gpus_per_node=0", "cpus_per_node=1")
    return Launch(folder, *cluster.prefix, *DISTBENCH, "tune", *keys, *nodes).finish_alone()


SCENARIOS = (tuning, requeued, two_node_job, array, cancelled, second_node_dies)


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with two_nodes() as started:
        yield started


@pytest.fixture(scope="module")
def outcome(cluster, request, tmp_path_factory):
    scenarios = {scenario.__name__: partial(scenario, cluster) for scenario in SCENARIOS}
    return run_together(selected(scenarios, request), tmp_path_factory.mktemp("slurm"), at_once=4)


@pytest.mark.parametrize("name", ["two_node_job"])
def test_a_two_node_job_from_an_installed_package_shards_and_passes(outcome, name):
    launch = outcome(name)
    record = read_record(launch.folder / FOLDER)
    assert record["status"] == "pass"
    assert (record["sharding"]["world_size"], record["environment"]["nodes"]) == (2, 2)
    assert record["sharding"]["local_parameters"] == record["model"]["parameters"] / 2
    assert record["environment"]["slurm"]["job_id"] == launch.job
    assert launch.facts["Command"] == str(launch.folder / "site/distbench/slurm/distbench.sbatch")
    assert (launch.facts["Partition"], launch.facts["TimeLimit"]) == ("bench", "00:20:00")
    assert launch.facts["TresPerNode"].endswith("gpu:1")
    assert "status    pass" in (launch.folder / FOLDER / f"slurm-{launch.job}.log").read_text()


@pytest.mark.parametrize("name", ["two_node_job"])
def test_each_rank_gets_its_node_the_set_up_and_the_arguments_unchanged(outcome, name):
    launch = outcome(name)
    for rank in (0, 1):
        seen = json.loads((launch.folder / f"seen-rank{rank}.json").read_text())
        assert seen["note"] == AWKWARD
        assert f"model.config.note='{AWKWARD}'" in seen["arguments"]
        assert seen["environment"] == {
            "SLURM_NODEID": str(rank),
            "MASTER_PORT": str(20000 + int(launch.job)),
            "TRITON_CACHE_DIR": str(launch.folder / "cache" / "triton"),
            "FROM_SETUP": f"0:{launch.job}",
        }
    assert not list(launch.folder.rglob("ran"))


@pytest.mark.parametrize("name", ["array"])
def test_a_sweep_is_an_array_and_is_not_submitted_twice(outcome, name):
    launch, again = outcome(name)
    records = [read_record(path.parent) for path in sorted(launch.folder.glob("out/*/result.json"))]
    assert [record["status"] for record in records] == ["unchecked", "eager_fail_to_run"]
    ids = [record["environment"]["slurm"] for record in records]
    assert [(each["array_job_id"], each["array_task_id"]) for each in ids] == [
        (launch.job, "0"),
        (launch.job, "1"),
    ]
    assert again.code == 1
    assert "submitting" not in again.output
    assert "model.config.fault=raise: eager_fail_to_run on rank 0: ValueError" in again.output


@pytest.mark.parametrize(("name", "rank"), [("cancelled", None), ("second_node_dies", 1)])
def test_a_job_that_is_ended_is_killed_and_keeps_its_steps(outcome, name, rank):
    launch = outcome(name)
    record = read_record(launch.out)
    assert (record["status"], record["error"]["rank"]) == ("killed", rank)
    assert len(record["eager"]["samples_ms"]) >= 4
    assert len(list(launch.out.glob("wandb/offline-run-*"))) == (name == "cancelled")
    wait_for(lambda: not processes_in(launch.folder), 10)


@pytest.mark.parametrize("name", ["requeued"])
def test_a_requeued_job_resumes_and_never_repeats_a_finished_run(outcome, name):
    launch = outcome(name)
    record = read_record(launch.out)
    assert (record["status"], record["environment"]["slurm"]["restart_count"]) == ("unchecked", "1")
    [attempt] = launch.out.glob("attempt-*.json")
    assert json.loads(attempt.read_text())["status"] == "killed"
    assert "not run again" in (launch.folder / f"slurm-{launch.job}.out").read_text()


@pytest.mark.parametrize("name", ["tuning"])
def test_tune_measures_and_checks_through_slurm(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    records = [read_record(path.parent) for path in launch.folder.glob("out/*/result.json")]
    assert sorted((record["status"], record["environment"]["nodes"]) for record in records) == [
        ("pass", 2),
        ("unchecked", 2),
    ]
    assert launch.output.splitlines()[-1].startswith("distbench submit nodes=2 nproc=1 gpus_per_node=0 ")
