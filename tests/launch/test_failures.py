"""Nothing hangs and nothing is lost: real faults in real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import psutil
import pytest
from launches import DISTBENCH, FAULTY, ONE_PROCESS, Launch, fault, run_together, selected, torchrun

from distbench.config.compose import load_config
from distbench.guard.causes import explain_death
from distbench.guard.job import first_record
from distbench.results.store import load_result, save_result

TIMEOUT_S = 4
SHORT = f"timeout={TIMEOUT_S}"
RUN = (*DISTBENCH, "run")
SMALL_DISK = ("unshare", "--map-root-user", "--mount")


def start(folder, launcher, *overrides, **environment):
    return Launch(folder, *launcher, *FAULTY, "output_dir=out", *overrides, **environment)


def plain(launcher, *overrides, linger_s=0):
    return lambda folder: start(folder, launcher, *overrides).finish(linger_s)


def ctrl_c(folder):
    launch = start(folder, RUN, "nproc=2", *fault("sleep", 1))
    launch.await_fault(1)
    os.killpg(launch.process.pid, signal.SIGINT)
    return launch.finish()


def torchrun_killed(folder):
    launch = start(folder, torchrun(1), *fault("sleep"))
    launch.await_fault()
    launch.process.kill()
    return launch.finish(linger_s=40)


def everything_killed(folder):
    """All but the supervisor, the watchdog first."""
    launch = start(folder, RUN, "nproc=1", *fault("stop"), "wandb.mode=offline")
    launch.await_fault()
    for process in reversed(psutil.Process(launch.process.pid).children(recursive=True)):
        process.kill()
    return launch.finish()


def wandb_server(folder, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen(100)  # and never answers
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        overrides = (*fault("none"), "wandb.mode=online")
        return start(folder, ONE_PROCESS, *overrides, WANDB_BASE_URL=url, WANDB_API_KEY="a" * 40).finish()


def disk_fills(folder):
    if subprocess.run(["sh", "-c", f"{' '.join(SMALL_DISK)} true"], capture_output=True).returncode:
        return None
    script = """
        mkdir disk tmp && mount -t tmpfs -o size=256k tmpfs disk
        mkdir disk/old && echo earlier >disk/old/result.json
        "$@" output_dir=disk/out; echo "first: $?"
        "$@" output_dir=disk/next; echo "second: $?"
        cp -r disk/old disk/out .
    """
    command = (*SMALL_DISK, "sh", "-c", script, "sh", *ONE_PROCESS, *FAULTY, *fault("fill_disk"))
    return Launch(folder, *command, TMPDIR=str(folder / "tmp")).finish()


SCENARIOS = {
    "wandb_stalls": partial(wandb_server, listens=True),
    "wandb_down": partial(wandb_server, listens=False),
    "long_compile": lambda folder: start(
        folder, ONE_PROCESS, *fault("slow"), "compile=inductor", "compile.cache=cold", SHORT
    ).finish(),
    "rank_0_stops": plain(torchrun(2), *fault("stop", 0), SHORT),
    "rank_1_hangs": plain(RUN, "nproc=2", *fault("sleep", 1), SHORT),
    "all_spin": plain(torchrun(2), *fault("spin", 0, 1), SHORT),
    "raises": plain(torchrun(2), *fault("raise", 1), "wandb.mode=offline"),
    "raises_compiled": plain(ONE_PROCESS, *fault("raise_compiled"), "compile=eager"),
    "out_of_memory": plain(RUN, "nproc=2", *fault("oom", 1)),
    "rank_0_dies": plain(torchrun(2), *fault("die", 0)),
    "only_process_dies": plain(ONE_PROCESS, *fault("die"), linger_s=40),
    "only_process_aborts": plain(ONE_PROCESS, *fault("abort"), linger_s=40),
    "bad_input_after_figures": plain(ONE_PROCESS, *fault("refuse")),
    "ctrl_c": ctrl_c,
    "torchrun_killed": torchrun_killed,
    "everything_killed": everything_killed,
    "disk_fills": disk_fills,
    "late_bad_input": plain(RUN, "nproc=2", "model.wrap=[Nothing]"),
}


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    return run_together(selected(SCENARIOS, request), tmp_path_factory.mktemp("faults"), at_once=4)


@pytest.mark.parametrize(
    ("name", "status", "rank", "message"),
    [
        ("raises", "eager_fail_to_run", 1, "ValueError: planted on rank 1"),
        ("out_of_memory", "OOM", 1, "allocate"),
        ("rank_0_dies", "killed", 0, "SIGKILL"),
        ("only_process_dies", "killed", 0, "SIGKILL"),
        ("only_process_aborts", "killed", 0, "crashed with SIGABRT in _abort"),
        ("bad_input_after_figures", "eager_fail_to_run", 0, "planted too late"),
        ("ctrl_c", "killed", None, "received SIG"),
        ("torchrun_killed", "killed", None, "torchrun was killed"),
        ("everything_killed", "killed", None, "no verdict"),
        ("rank_0_stops", "timeout", 0, "no answer from rank 0"),
        ("rank_1_hangs", "timeout", 1, "no progress for 4 s"),
        ("all_spin", "timeout", None, "no progress for 4 s"),
    ],
)
def test_a_fault_ends_with_its_status_and_keeps_the_timed_steps(outcome, name, status, rank, message):
    launch = outcome(name)
    record = launch.record
    assert (record["status"], record["error"]["rank"]) == (status, rank), launch.output
    assert message in record["error"]["message"]
    assert len(record["eager"]["samples_ms"]) >= 4
    assert record["eager"]["peak_memory_bytes"] > 0
    assert launch.code != 0
    assert launch.left == []
    assert launch.seconds_after_fault < TIMEOUT_S + 45


@pytest.mark.parametrize("name", ["raises_compiled"])
def test_an_error_in_the_compiled_arm_keeps_the_eager_figures(outcome, name):
    launch = outcome(name)
    assert (launch.code, launch.record["status"]) == (1, "fail_to_run"), launch.output
    assert launch.record["error"]["message"] == "ValueError: planted on rank 0"
    assert launch.record["eager"]["peak_memory_bytes"] > 0


@pytest.mark.parametrize("name", ["rank_1_hangs"])
def test_a_hang_shows_where_each_rank_stands(outcome, name):
    launch = outcome(name)
    stacks = launch.record["error"]["traceback"]
    assert stacks.index("rank 1:") < stacks.index("time.sleep(600)") < stacks.index("rank 0:")
    assert "Traceback" not in launch.output


@pytest.mark.parametrize("name", ["long_compile"])
def test_a_long_compile_and_a_slow_step_are_no_hang(outcome, name):
    launch = outcome(name)
    assert (launch.code, launch.record["status"]) == (0, "unchecked"), launch.output
    assert max(launch.record["eager"]["samples_ms"] + launch.record["compiled"]["samples_ms"]) > 8000
    assert launch.record["compile"]["cache_hits"] == 0
    assert launch.left == []


@pytest.mark.parametrize("name", ["raises", "everything_killed"])
def test_a_failed_run_has_one_wandb_run_marked_failed(outcome, name):
    launch = outcome(name)
    [run] = (launch.folder / "out" / "wandb").glob("offline-run-*")
    assert run.name.endswith(launch.record["wandb"]["id"])
    command = [ONE_PROCESS[0], "-m", "wandb", "leet", "inspect", "--json", str(run)]
    stream = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    [ending] = [record["exit"] for record in map(json.loads, stream.splitlines()) if "exit" in record]
    assert ending["exit_code"] == 1


@pytest.mark.parametrize("name", ["wandb_down", "wandb_stalls"])
def test_a_broken_wandb_server_costs_a_minute_at_most(outcome, name):
    launch = outcome(name)
    assert (launch.code, launch.record["status"]) == (0, "unchecked"), launch.output
    assert launch.record["wandb"]["mode"] != "online"
    assert launch.record["wandb"]["message"]
    finished = launch.record["owner"]["created"] + launch.record["seconds"]
    assert launch.ended - finished < 60 + 10  # the record's clock starts after Python has
    assert launch.left == []


@pytest.mark.parametrize("name", ["disk_fills"])
def test_a_full_disk_is_named_and_loses_nothing(outcome, name):
    launch = outcome(name)
    if launch is None:
        pytest.skip("a small disk needs `unshare --map-root-user --mount`")
    assert "first: 1" in launch.output
    assert "cannot write to disk/next: No space left on device\nsecond: 2" in launch.output
    [rescued] = launch.folder.glob("tmp/distbench-rescued-*")
    assert f"No space left on device; the result is in {rescued}" in launch.output
    assert len(load_result(rescued).eager.samples_ms) == 20
    assert load_result(launch.folder / "out").status == "killed"  # its last whole record
    assert (launch.folder / "old" / "result.json").read_text() == "earlier\n"


@pytest.mark.parametrize("name", ["late_bad_input"])
def test_bad_input_that_only_the_model_shows_is_said_once(outcome, name):
    launch = outcome(name)
    [complaint] = [line for line in launch.output.splitlines() if not line.startswith("[distbench")]
    assert "Nothing" in complaint
    assert launch.code == 2
    assert not (launch.folder / "out").exists()


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "out").write_text("mine")
    launch = start(tmp_path, RUN, "nproc=2", "output_dir=out/run").finish()
    assert (launch.code, launch.output) == (2, "distbench: cannot write to out/run: Not a directory\n")
    assert (tmp_path / "out").read_text() == "mine"


def test_a_running_record_reads_as_killed_once_its_owner_is_gone(tmp_path):
    record = first_record(load_config(["model=toy"]), [], 1)
    with subprocess.Popen(["sleep", "600"]) as owner:
        record.owner = replace(record.owner, pid=owner.pid, created=psutil.Process(owner.pid).create_time())
        save_result(tmp_path, record)
        alive = load_result(tmp_path).status
        owner.kill()
    assert (alive, load_result(tmp_path).status) == ("running", "killed")


@pytest.mark.parametrize(("crash", "name"), [("os.abort()", "SIGABRT"), ("ctypes.string_at(0)", "SIGSEGV")])
def test_a_crash_is_told_by_its_signal(crash, name, tmp_path):
    script = f"import ctypes, os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{crash}"
    command = [sys.executable, "-X", "faulthandler", "-c", script]
    message = explain_death(
        subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stderr, None
    )
    assert message.startswith(f"crashed with {name} in ")
    assert "SIGKILL" not in message
    assert "different parameters" not in message
