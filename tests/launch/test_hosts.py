"""Ranks on two hosts whose names do not resolve, and ranks that other launchers start."""

import json
import subprocess
import sys

import pytest
from hosts import require, two_hosts
from launches import FAULTY, ONE_PROCESS, Launch, run_together
from paths import SUPPORT

from distbench.__main__ import main


@pytest.fixture(scope="module")
def hosts():
    require()
    with two_hosts() as made:
        yield made


def join(hosts, folder, port, mode, masters, **environment):
    """What each of two ranks saw, with at first 100 open files of 4,000."""
    folder.mkdir()
    rank = ("prlimit", "--nofile=100:4000", sys.executable, str(SUPPORT / "joining_rank.py"), mode)
    shared = {"WORLD_SIZE": "2", "MASTER_PORT": str(port)} | environment
    launches = [
        Launch(folder / str(number), *host.prefix, *rank, RANK=str(number), MASTER_ADDR=master, **shared)
        for number, (host, master) in enumerate(zip(hosts, masters, strict=True))
    ]
    assert [launch.finish().code for launch in launches] == [0, 0], [launch.output for launch in launches]
    return [json.loads(launch.output.splitlines()[-1]) for launch in launches]


@pytest.fixture(scope="module")
def seen(hosts, tmp_path_factory):
    master = hosts[0].address
    scenarios = {
        # As where /etc/hosts gives the first host's own name a loopback address.
        "unset": lambda folder: join(hosts, folder, 29501, "at_once", ("127.0.1.1", master)),
        "set": lambda folder: join(
            hosts, folder, 29502, "on_demand", [master] * 2, GLOO_SOCKET_IFNAME="spare0"
        ),
    }
    return run_together(scenarios, tmp_path_factory.mktemp("hosts"), at_once=2)


def test_the_names_of_the_hosts_do_not_resolve(hosts):
    for host in hosts:
        assert subprocess.run([*host.prefix, "getent", "hosts", "first-host", "second-host"]).returncode == 2


def test_gloo_takes_the_interface_that_leads_to_the_first_host(hosts, seen):
    for host, rank in zip(hosts, seen("unset"), strict=True):
        assert (rank["total"], rank["sockets"]) == (3, [host.address] * 3)
        assert rank["variables"] == {}  # or results would differ by a setting that nobody made


def test_the_interface_of_the_user_wins(hosts, seen):
    assert [set(rank["sockets"]) for rank in seen("set")] == [{host.spare_address} for host in hosts]


def test_beside_a_gpu_only_one_gloo_group_of_three_connects_before_it_is_used(seen):
    assert [(len(rank["sockets"]), rank["total"]) for rank in seen("set")] == [(1, 3)] * 2


def test_a_rank_raises_its_limit_of_open_files(seen):
    assert [rank["limits"] for rank in seen("unset")] == [[4000, 4000]] * 2


def test_a_hard_limit_that_is_too_low_is_refused_before_any_peer_is_awaited(tmp_path):
    ranks = {"RANK": "0", "WORLD_SIZE": "512", "LOCAL_WORLD_SIZE": "8"}
    command = ("prlimit", "--nofile=1024", *ONE_PROCESS, *FAULTY, "--local-rank=0")
    launch = Launch(tmp_path, *command, **ranks).finish()
    assert launch.code == 2
    assert launch.output.startswith(
        "distbench: 512 ranks need 1088 open files each, and `ulimit -Hn` allows 1024"
    )


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, "these 2 tasks would be a run of one rank; use"),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "0"}, "these 8 tasks"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "0", "TORCHELASTIC_RESTART_COUNT": "1"}, "drop --max-restarts"),
        ({"WORLD_SIZE": "2", "RANK": "0", "DISTBENCH_FOLDER_IS_MADE": "1"}, "the ranks cannot see out, so"),
    ],
)
def test_a_launch_that_would_mislead_is_refused_once(variables, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["--local_rank=0", "model=toy", "output_dir=out"]) == 2
    assert [advice in line for line in capsys.readouterr().err.splitlines()] == ([True] if advice else [])
    assert list(tmp_path.iterdir()) == []
