"""distbench.record around loops of every kind, on real ranks."""

import json
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from hub_models import TEXT_MODEL, saved
from own_jobs import batch_of, stock_model, train_step
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distbench
from distbench import cli
from distbench.recording import keeper, session
from distbench.results import load_result

QUIET = "wandb.mode=disabled"
PARAMETERS = 82_240


def formula(lengths):
    """The FLOPs of a training step of the stock llama on rows of these real lengths."""
    width, kv = TEXT_MODEL["hidden_size"], 32
    products = 2 * (2 * width**2 + 2 * width * kv + 3 * width * 64) + 256 * width
    return sum(6 * products * length + 2 * 12 * width * length**2 for length in lengths)


def world(name="dp"):
    return DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu", mesh_dim_names=(name,))


def fsdp2(model, **options):
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mesh=world(), **options)
    return model


def by_hand_with_everything(model):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = checkpoint_wrapper(block)
        model.model.layers[index].compile(backend="aot_eager")
    model.config.use_cache = False
    return fsdp2(model, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False)


def fsdp1(model):
    policy = fsdp.wrap.ModuleWrapPolicy({type(model.model.layers[0])})
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def torch_tensor_parallel(model):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for block in model.model.layers:
        parallelize_module(block.mlp, world("tp"), plan)
    return model


def compiled_in_place(model):
    model.compile(backend="eager", fullgraph=True)
    return model


def through_distbench(*keys):
    return partial(_parallelized, keys)


def _parallelized(keys, model):
    return distbench.parallelize(model, "device=cpu", "compile=none", *keys)


def compiled_ddp(model):
    return torch.compile(DistributedDataParallel(model), backend="eager")


def record_a_loop(ranks, folder, wrap, autocast=False, shares_batch=False, steps=6):
    torch.compiler.reset()
    model = wrap(stock_model())
    optimizer = torch.optim.AdamW(model.parameters())
    with distbench.record(model, QUIET, output_dir=folder) as recorder:
        for step in range(steps):
            batch = batch_of(
                step, 0 if shares_batch else ranks.rank, padding=4 if shares_batch else 4 + ranks.rank
            )
            with recorder.step(batch), torch.autocast("cpu") if autocast else nullcontext():
                train_step(model, optimizer, batch)


@pytest.mark.parametrize(
    ("wrap", "options", "label"),
    [
        (DistributedDataParallel, (), "ddp fp32 none none"),
        (compiled_ddp, (True,), "ddp amp eager/model none"),
        (compiled_in_place, (True,), "none amp eager/model none"),
        (fsdp2, (), "fsdp fp32 none none"),
        (by_hand_with_everything, (), "fsdp bf16 aot_eager/block full"),
        (fsdp1, (), "fsdp1 fp32 none none"),
        (torch_tensor_parallel, (False, True), "none fp32 none none"),
        (through_distbench("parallel=ddp", "precision=amp"), (), "ddp amp none none"),
        (through_distbench("recipe=tuned", "checkpointing=selective"), (), "fsdp fp32 none selective"),
        (through_distbench("parallel.tensor=2"), (False, True), "fsdp fp32 none none"),
    ],
)
def test_the_label_and_the_work_are_those_of_the_live_job(pair, tmp_path, wrap, options, label):
    pair.call(record_a_loop, tmp_path, wrap, *options)
    result = load_result(tmp_path)
    config, [arm], shares_batch = result.config, result.arms().values(), options == (False, True)
    compiled = f"{result.compile.backend}/{result.compile.scope}" if result.compile else "none"
    assert f"{result.sharding.strategy} {config['precision']} {compiled} {config['checkpointing']}" == label
    assert (result.status, result.notes, bool(result.compiled)) == ("unchecked", [], compiled != "none")
    assert config["parallel"]["reshard_after_forward"] == (wrap is not by_hand_with_everything)
    assert (config["parallel"]["tensor"], config["batch_size"], config["seq_len"]) == (
        1 + shares_batch,
        2,
        16,
    )
    lengths = [16, 12] if shares_batch else [16, 12, 16, 11]
    assert (arm.tokens_per_step, arm.flops_per_step) == (sum(lengths), formula(lengths))
    assert (result.model.parameters, result.model.architecture) == (PARAMETERS, "LlamaForCausalLM")
    assert len(arm.samples_ms) == result.recording.steps == 4
    assert arm.tokens_per_s == pytest.approx(1000 * sum(lengths) / arm.step_ms)
    assert arm.mfu == pytest.approx(1000 * formula(lengths) / arm.step_ms / result.peak.flops_per_s)
    if result.sharding.strategy.startswith("fsdp") and not shares_batch:
        assert result.sharding.local_parameters == PARAMETERS // 2


def record_like_a_benchmark(ranks, folder, source, keys):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    model = distbench.parallelize(model.train(), "device=cpu", "compile=none", *keys)
    optimizer = torch.optim.AdamW(model.parameters())
    with distbench.record(model, QUIET, output_dir=folder) as recorder:
        for _ in range(5):
            tokens = torch.randint(4, 200, (2, 16))
            with recorder.step(batch := {"input_ids": tokens, "labels": tokens}):
                train_step(model, optimizer, batch)


@pytest.mark.parametrize(
    ("model_type", "settings", "keys"),
    [("llama", {}, []), ("mixtral", {"num_local_experts": 4}, ["parallel=ddp"])],
)
def test_a_job_has_the_flops_and_memory_of_its_benchmark(pair, tmp_path, capsys, model_type, settings, keys):
    hub = saved(tmp_path / "model", model_type, **TEXT_MODEL | settings | {"vocab_size": 4096})
    benchmark = pair.benchmark(*hub, "compile=none", "accuracy=false", "diagnose=false", *keys)
    pair.call(record_like_a_benchmark, tmp_path / "job", str(tmp_path / "model"), keys)
    job = load_result(tmp_path / "job")
    assert job.eager.flops_per_step == benchmark.eager.flops_per_step
    assert job.eager.peak_memory_bytes == pytest.approx(benchmark.eager.peak_memory_bytes, rel=0.03)
    assert job.sharding.axes == benchmark.sharding.axes and job.sharding.units == benchmark.sharding.units

    sides = benchmark.config["output_dir"], str(tmp_path / "job")
    assert cli.main(["compare", *sides, "--tolerance", "99", "--memory-tolerance", "3", "--json"]) in (
        0,
        1,
        3,
    )
    told = json.dumps(json.loads(capsys.readouterr().out))
    assert "eager median step" in told and "not comparable" not in told


def sleep_through_a_loop(ranks, folder):
    with distbench.record(nn.Linear(2, 2), QUIET, output_dir=folder) as recorder:
        for step in range(8):
            time.sleep(0.03 * ranks.rank)
            with recorder.step([{"input_ids": torch.ones(1 + ranks.rank, 5, dtype=torch.long)}] * 2):
                time.sleep(0.5 if step == 0 else 0.06 if step % 2 == ranks.rank else 0.001)
            with recorder.pause():
                time.sleep(0.1)


def test_a_step_is_its_slowest_ranks_and_waiting_for_data_is_apart(pair, tmp_path):
    pair.call(sleep_through_a_loop, tmp_path)
    result = load_result(tmp_path)
    arm, recording = result.eager, result.recording
    assert len(arm.samples_ms) == 6 and min(arm.samples_ms) >= 60 and max(arm.samples_ms) < 500
    assert 30 <= recording.data_wait_ms < 100 and 0.2 < recording.data_wait_share < 0.8
    assert (arm.tokens_per_step, result.config["grad_accum"], recording.ranks) == (30, 2, 2)


class Trouble(Exception):
    pass


def raise_on_one_rank(ranks, folder, failing):
    error = Trouble("hf_" + "a1B2" * 9 + " went wrong")
    try:
        with distbench.record(nn.Linear(2, 2), QUIET, output_dir=folder) as recorder:
            for step in range(5):
                with recorder.step(torch.ones(2, 2)):
                    if step == 4 and ranks.rank == failing:
                        raise error
            # As in a collective that the other rank never joins. The result must not wait for this one.
            while ranks.rank == 0 and load_result(folder).status == "running":
                time.sleep(0.05)
    except Trouble as caught:
        return caught is error and caught.__context__ is None


@pytest.mark.parametrize("failing", [0, 1])
def test_an_exception_is_stored_and_raised_unchanged(pair, tmp_path, failing):
    assert pair.call(raise_on_one_rank, tmp_path, failing)[failing] is True
    result = load_result(tmp_path)
    assert (result.status, result.error.rank, result.error.phase) == (
        "eager_fail_to_run",
        failing,
        "in step 5",
    )
    assert (
        result.error.message == "Trouble: [redacted] went wrong" and "raise error" in result.error.traceback
    )
    assert result.eager.step_ms > 0


def train_with_a_fault(ranks, folder, broken):
    model, losses = DistributedDataParallel(stock_model()), []
    optimizer = torch.optim.AdamW(model.parameters())
    owner, name, rank = {
        "nothing": (session, "count", None),
        "flops": (session, "find_prices", 0),
        "label": (session, "read_label", 0),
        "counting": (session, "count", 1),
        "start": (session, "Exchange", 1),
        "disk": (keeper, "save_result", 0),
        "store": (session.Exchange, "_open", 1),
    }[broken]
    fault = (
        mock.patch.object(owner, name, side_effect=OSError("broken")) if ranks.rank == rank else nullcontext()
    )
    with (
        fault,
        mock.patch.object(keeper, "FIRST_REPORTS_S", 0.3),
        mock.patch.object(session, "_numbers", iter([f"{folder}"])),
        distbench.record(model, QUIET, output_dir=folder) as recorder,
    ):
        for step in range(4):
            with recorder.step(batch := batch_of(step, ranks.rank)):
                losses.append(train_step(model, optimizer, batch))
    return losses, torch.rand(1).item()


def test_no_fault_of_the_recorder_reaches_the_training(pair, tmp_path):
    wanted = pair.call(train_with_a_fault, tmp_path / "nothing", "nothing")
    said = {
        "flops": "could not tell FLOPs and MFU: OSError: broken",
        "label": "could not tell what the model is",
        "counting": "the recorder of rank 1 stopped after 0 step(s): OSError: broken",
        "start": "only 1 of 2 ranks have reported",
        "store": "only 1 of 2 ranks have reported",
        "disk": "",
    }
    for broken, note in said.items():
        assert pair.call(train_with_a_fault, tmp_path / broken, broken) == wanted
        result = load_result(tmp_path / broken)
        assert result.status == "unchecked" and note in " ".join(result.notes)
        if broken in ("counting", "start", "store"):
            assert result.eager.step_ms and result.eager.tokens_per_s is result.eager.mfu is None
