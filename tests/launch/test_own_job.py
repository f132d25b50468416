"""A user's own jobs under torchrun: the exported script, the Trainer, accelerate, and their wandb runs."""

import json
import re
import sys

import pytest
import transformers
from launches import DISTBENCH, Launch, run_together, selected, torchrun
from paths import CHECKOUT, SUPPORT
from wandb_mock import WandbMock

from distbench import cli
from distbench.results import load_result

TINY = ("model=llama", "size=tiny", "device=cpu", "world_size=2")
TORCHRUN = torchrun(2)[:-2]
DYING = """
import os, time, torch, distbench
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
with distbench.record(model, output_dir="out") as recorder:
    for step in range(10**6):
        with recorder.step(batch := torch.ones(2, 4)):
            if step == 5 and os.environ["RANK"] == "1":
                raise ValueError("a bad batch")
            model(batch).sum().backward()
"""
WITH_WANDB = """
import os, torch, wandb, distbench
settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True, console="off")
settings.x_stats_coreweave_metadata_base_url = os.environ["WANDB_BASE_URL"]  # so that no other host is asked
run = wandb.init(project="mine", config={"world_size": "mine"}, settings=settings)
model = torch.nn.Linear(4, 4)
with distbench.record(model, output_dir="out") as recorder:
    for step in range(6):
        with recorder.step(batch := torch.ones(2, 4)):
            model(batch).sum().backward()
        run.log({"own": step}, step=step)
wandb.log({"own": 6}, step=6)
run.finish()
with distbench.record(model, "wandb.project=ours", output_dir="alone") as recorder:
    for step in range(4):
        with recorder.step(batch):
            model(batch).sum().backward()
"""


def exported(folder, name, *keys):
    launch = Launch(folder, "bash", "-c", f'"$@" > {name}', "-", *DISTBENCH, "export", *keys).finish()
    assert launch.code == 0, launch.output
    return name


def script(folder):
    keys = ("recipe=tuned", "checkpointing=selective", "compile=aot_eager", "learning_rate=1e-2")
    name = exported(
        folder, "train.py", *TINY, *keys, "output_dir=out", "wandb.mode=disabled", "--to", "python"
    )
    return Launch(folder, *TORCHRUN, name).finish()


def trainer(folder):
    keys = ("compile=none", "grad_accum=2", "max_grad_norm=0.5", "learning_rate=1e-2")
    name = exported(folder, "trainer.yaml", *TINY, *keys, "--to", "trainer")
    return Launch(folder, *TORCHRUN, SUPPORT / "trainer_job.py", name).finish()


def dying(folder):
    folder.mkdir()
    (folder / "train.py").write_text(DYING)
    return Launch(folder, *TORCHRUN, "train.py").finish()


def with_wandb(folder):
    server = WandbMock()
    try:
        launch = Launch(folder, sys.executable, "-c", WITH_WANDB, **server.environment).finish(5)
    finally:
        server.close()
    launch.runs = {run.project: run for run in server.runs.values()}
    return launch


def tuned_from_a_file(folder):
    keys = ("model=toy", "device=cpu", "batch_size=8", "parallel.reshard_after_forward=true", "recipe=stock")
    keys += ("checkpointing=none,full", "model.wrap=auto", "max_runs=2", "wandb.mode=disabled")
    return Launch(folder, *DISTBENCH, "tune", "--from", CHECKOUT / "examples/accelerate.yaml", *keys).finish()


SCENARIOS = {each.__name__: each for each in (trainer, tuned_from_a_file, script, dying, with_wandb)}


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    return run_together(selected(SCENARIOS, request), tmp_path_factory.mktemp("own"), at_once=2)


@pytest.mark.parametrize("name", ["script"])
def test_the_exported_script_trains_with_every_lever_and_records_itself(outcome, name, plan_json):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    assert len(re.findall(r"^step \d: loss 6\.\d+$", launch.output, re.MULTILINE)) == 10
    assert len((launch.folder / "train.py").read_text().splitlines()) < 80
    result = load_result(launch.folder / "out")
    planned = plan_json(*TINY, "recipe=tuned", "checkpointing=selective", "compile=aot_eager")
    assert {*result.levers, "fused_optimizer"} == set(planned["levers"])
    assert (result.status, result.model.name, result.sharding.strategy) == ("unchecked", "llama", "fsdp")
    assert (result.compile.backend, result.compile.graph_breaks, result.compile.recompiles) == (
        "aot_eager",
        0,
        0,
    )
    assert (result.eager, result.compiled.tokens_per_step, result.recording.steps) == (None, 128, 8)
    assert cli.main(["report", str(launch.folder / "out"), "--out", str(launch.folder / "report")]) == 0


@pytest.mark.parametrize("name", ["trainer"])
def test_the_record_says_that_the_trainer_and_accelerate_run_ddp_on_a_cpu(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    assert "fsdp: true" in (launch.folder / "trainer.yaml").read_text()
    stock, by_accelerate = (load_result(launch.folder / each) for each in ("stock", "accelerate"))
    assert (stock.status, stock.sharding.strategy, stock.config["precision"]) == ("unchecked", "ddp", "fp32")
    assert (stock.config["grad_accum"], stock.recording.steps, stock.notes) == (2, 3, [])
    assert (
        96 < stock.eager.tokens_per_step < 128 and stock.eager.mfu > 0 and stock.eager.peak_memory_bytes > 0
    )
    label = by_accelerate.sharding.strategy, by_accelerate.config["precision"], by_accelerate.compile.backend
    assert label == ("ddp", "amp", "eager") and by_accelerate.compiled.tokens_per_step == 56


@pytest.mark.parametrize("name", ["trainer"])
def test_the_trainer_trains_evaluates_and_saves_a_parallelized_model_and_keeps_its_exception(outcome, name):
    folder = outcome(name).folder
    found = json.loads((folder / "found.json").read_text())
    assert len(found["stock"]) == 12 and found["tuned"] == pytest.approx(found["stock"], rel=1e-3)
    assert load_result(folder / "tuned").sharding.strategy == "fsdp"
    _, loading = transformers.LlamaForCausalLM.from_pretrained(
        folder / "tuned/checkpoint-5", output_loading_info=True
    )
    assert not any(loading.values())
    failed = load_result(folder / "failing")
    assert (found["raised"], failed.error.message) == ("in a callback", "ZeroDivisionError: in a callback")


@pytest.mark.parametrize("name", ["dying"])
def test_the_error_of_another_rank_is_stored_before_the_launcher_ends_the_job(outcome, name):
    launch = outcome(name)
    error = launch.record["error"]
    assert (launch.code, launch.left, launch.record["status"]) == (1, [], "eager_fail_to_run")
    assert (error["rank"], error["message"]) == (1, "ValueError: a bad batch")
    assert launch.record["eager"]["sequences_per_s"] > 0


@pytest.mark.parametrize("name", ["with_wandb"])
def test_it_logs_into_the_jobs_run_and_leaves_its_steps_and_its_end_alone(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    assert launch.runs.keys() == {"mine", "ours"}
    for project, folder in (("mine", "out"), ("ours", "alone")):
        result, summary = load_result(launch.folder / folder), launch.runs[project].summary
        assert (summary["status"], summary["eager/step_ms"]) == ("unchecked", result.eager.step_ms)
        assert summary["recording/data_wait_ms"] == result.recording.data_wait_ms
        assert (result.wandb.mode, launch.runs[project].exit_code) == ("online", 0)
    own = launch.runs["mine"]
    assert [(row["_step"], row["own"]) for row in own.history] == [(step, step) for step in range(7)]
    assert own.config["world_size"] == "mine" and "setup" in own.config


@pytest.mark.parametrize("name", ["tuned_from_a_file"])
def test_tune_measures_the_users_settings_beside_another_candidate(outcome, name):
    launch = outcome(name)
    assert launch.code == 0, launch.output
    stored = [load_result(path) for path in launch.folder.glob("outputs/*/*/result.json")]
    assert {result.config["checkpointing"] for result in stored} == {"full", "none"} and len(stored) == 3
    assert "(yours)" in launch.output and "what you run today" in launch.output
    assert re.search(r"distbench export .*device=cpu.* world_size=2 --to accelerate\n", launch.output)
