"""`distbench submit` as far as it goes without SLURM."""

import os
import shlex

from hub_mock import NAME, HubMock
from hub_models import checkpoint, hub

from distbench import cli


def test_a_dry_run_checks_gpu_settings_without_a_gpu_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    on_gpus = ("device=cuda", "parallel.cpu_offload=true", "compile.mode=reduce-overhead", "gpus_per_node=8")
    sweep = ("model=toy", "nodes=1,4", "seed=1,2", "account=a b", "max_parallel=1", "output_dir=out")
    assert cli.main(["submit", *on_gpus, *sweep, "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("DISTBENCH_PYTHON=")]
    shared = {"sbatch", "--account=a b", "--gpus-per-node=8", "--exclusive", "--array=0-1%1"}
    assert [shared | {f"--nodes={n}"} <= set(words) for n, words in zip((1, 4), commands, strict=True)] == [
        True
    ] * 2
    assert [word for word in commands[0] if word.startswith("--mem")] == ["--mem=0"]
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_of_one_job_names_its_folder_and_its_container_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    container = ("rank_prefix=apptainer exec 'my $(image).sif'", "--srun=--comment=a b")
    assert cli.main(["submit", "model=toy", "output_dir=out", *container, "--dry-run"]) == 0
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert [word for word in words if word.startswith("output_dir=")] == [f"output_dir={tmp_path}/out"]
    assert words[1:3] == [
        "DISTBENCH_SRUN_OPTIONS='--comment=a b'",
        "DISTBENCH_RANK_PREFIX=apptainer exec 'my $(image).sif'",
    ]


def test_the_weights_are_in_the_cache_before_sbatch_is_called_but_not_after_a_dry_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint(tmp_path / "model")
    # The test cluster cannot reach the hub, so this stands for sbatch. It fails without the weights.
    (tmp_path / "sbatch").write_text("#!/bin/sh\nls home/hub/*/snapshots/*/model.safetensors && echo 7\n")
    (tmp_path / "sbatch").chmod(0o755)
    with HubMock(tmp_path / "home") as server:
        server.publish(tmp_path / "model")
        for name, value in (server.environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
            monkeypatch.setenv(name, value)
        command = ["submit", *hub(NAME, "model.pretrained=true"), "output_dir=out"]
        assert (cli.main([*command, "--dry-run"]), "model.safetensors" in server.sent) == (0, False)
        assert (cli.main(command), server.sent.count("model.safetensors")) == (0, 1)
