"""The record of a run that is under way, and the verdict on one that ended badly."""

import os
import time
from dataclasses import replace

import pytest
from launches import run_together, wait_for

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.guard.job import Job, first_record
from distbench.guard.progress import ProgressLog
from distbench.guard.verdict import Evidence, diagnose
from distbench.results.owner import STALE_S
from distbench.results.record import Arm
from distbench.results.store import claim_folder, load_result, save_result


def a_record():
    return first_record(load_config(["model=toy"]), [], 1)


def test_a_job_summarises_what_it_saves_and_never_writes_once_closed(tmp_path):
    job = Job(a_record(), tmp_path, rank=0)
    arm = job.result.eager = Arm(samples_ms=[1.0, 3.0])
    job.summarise = lambda: setattr(arm, "step_ms", max(arm.samples_ms))
    job.count(2, 10)
    arm.samples_ms.append(5.0)
    assert job.close().eager.step_ms == 5.0
    job.save()
    assert load_result(tmp_path).eager == Arm(samples_ms=[1.0, 3.0], step_ms=3.0)


def test_progress_before_the_first_phase_says_that_the_run_is_starting(monkeypatch, capsys):
    monkeypatch.setattr("distbench.guard.progress._HEARTBEAT_S", 0.05)
    progress = ProgressLog(enabled=True)
    said = wait_for(lambda: capsys.readouterr().err, 10)
    progress.close()
    assert said.splitlines()[0].endswith("] still starting")


def test_jobs_of_the_same_second_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [a_record() for _ in range(8)]
    claims = {str(i): lambda _, record=record: claim_folder(None, record) for i, record in enumerate(records)}
    folder = run_together(claims, tmp_path, at_once=8)
    assert len({folder(name) for name in claims}) == 8
    with pytest.raises(BadInput, match="never overwritten"):
        claim_folder(str(folder("0")), a_record())


def test_a_process_that_reuses_the_id_is_not_the_owner(tmp_path):
    record = a_record()
    record.owner.created -= 100
    save_result(tmp_path, record)
    assert load_result(tmp_path).status == "killed"


def test_an_owner_on_another_host_is_gone_when_its_record_is_stale(tmp_path):
    record = a_record()
    record.owner = replace(record.owner, machine="elsewhere", pid=2**22 + 1)
    save_result(tmp_path, record)
    assert load_result(tmp_path).status == "running"
    os.utime(tmp_path / "result.json", (time.time() - STALE_S - 1,) * 2)
    assert load_result(tmp_path).status == "killed"


@pytest.mark.parametrize(("waits_in", "blamed"), [("_engine_run_backward", True), ("all_gather", False)])
def test_a_hang_of_one_rank_in_backward_points_to_unused_parameters(waits_in, blamed):
    evidence = Evidence(2, joined={0, 1}, overdue="no progress for 4 s")
    for rank, function in enumerate((waits_in, "all_gather")):
        evidence.answers[rank] = {"in_torch": True, "stack": f'File "torch/a.py", line 1, in {function}\n'}
    status, failure = diagnose(evidence)
    assert (status, "parallel.find_unused_parameters=true" in failure.message) == ("timeout", blamed)
