"""What only a CUDA machine can show. Run with: pytest -m gpu"""

import time

import pytest
import torch
from own_jobs import batch_of, stock_model, train_step
from paths import CHECKOUT
from ranks_pool import RanksPool

import distbench
from distbench.results import load_result

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
WIDE = ("model=toy", "model.config.width=1024", "model.config.layers=8")


@pytest.fixture(scope="module")
def gpus():
    with RanksPool(min(2, torch.cuda.device_count()), "cuda") as pool:
        yield pool


@pytest.mark.parametrize("model", ["llama", "t5", "nanogpt"])
def test_main_job(gpus, model):
    result = gpus.benchmark(f"model={model}", "compile=inductor", "profile=true")
    assert (result.status, result.environment["backend"]) == ("pass", "nccl")
    assert 0 < result.compiled.peak_memory_bytes <= result.compiled.reserved_memory_bytes
    assert 0 < result.compiled.profile.forward_ms < result.compiled.profile.step_ms
    for arm in result.arms().values():
        assert min(arm.profile.parts_ms[part] for part in ("products", "elementwise")) > 0


@pytest.mark.parametrize(("model", "backend"), [("llama", "inductor"), ("t5", "none"), ("nanogpt", "none")])
def test_tuned(gpus, model, backend):
    result = gpus.benchmark(f"model={model}", f"compile={backend}", "recipe=tuned", "batch_size=20")
    assert (result.status, result.levers[0]) == ("pass", "chunked_loss")


@pytest.mark.parametrize(
    ("lever", "keys"),
    [
        ("padded_head", "model.config.vocab_size=509"),
        ("labelled_only", "model=bert batch_size=20"),
        ("keep_gathered", "grad_accum=3 parallel.reshard_after_forward=false"),
        ("recompute_pointwise", "model=mixtral model.config.output_router_logits=true"),
    ],
)
def test_lever(gpus, lever, keys):
    result = gpus.benchmark("compile=inductor", "recipe=tuned", f"tuned.{lever}=true", *keys.split())
    assert (result.status, result.levers[0]) == ("pass", "chunked_loss")


@pytest.mark.parametrize("setting", ["parallel=fsdp1", "parallel=ddp", "precision=fp16", "precision=amp"])
def test_matrix(gpus, setting):
    assert gpus.benchmark(setting).status == "pass"


@pytest.mark.parametrize("keys", ["lora.rank=8 recipe=tuned", "parallel.cpu_offload=true", "precision=fp8"])
def test_fine_tuning_on_packed_chats(gpus, keys):
    if "fp8" in keys and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with float8 products")
    data = (f"data={CHECKOUT / 'examples/chat.jsonl'}", "packing=pack", "seq_len=256")
    result = gpus.benchmark("model=qwen3_8b", "compile=inductor", "max_grad_norm=1", *data, *keys.split())
    assert (result.status, result.attention_kernels) == ("pass", ["packed varlen"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("axis", ["tensor", "context", "expert"])
def test_each_axis(gpus, axis):
    keys = ("model=mixtral", "compile=inductor", "checkpointing=full", "recipe=tuned", "max_grad_norm=1")
    result = gpus.benchmark(*keys, f"parallel.{axis}=2")
    assert (result.status, result.sharding.axes[axis], result.compile.graph_breaks) == ("pass", 2, 0)


def test_eager_against_eager_has_a_memory_ratio_of_one(gpus):
    assert gpus.benchmark(*WIDE, "compile=eager").compression_ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1"])
def test_cpu_offload_frees_the_device(gpus, parallel):
    base = (*WIDE, f"parallel={parallel}", "compile=none")
    resident, offloaded = gpus.benchmark(*base), gpus.benchmark(*base, "parallel.cpu_offload=true")
    assert offloaded.status == "pass"
    assert offloaded.eager.peak_memory_bytes < 0.6 * resident.eager.peak_memory_bytes


def test_cuda_graphs_are_replayed(gpus):
    graphs = ("compile=inductor", "compile.mode=reduce-overhead", "compile.scope=model")
    result = gpus.benchmark(*WIDE, *graphs, "task=infer", "parallel=none", "profile=true")
    assert result.status == "pass"
    with open(f"{result.config['output_dir']}/trace-rank0.json") as trace:
        assert "cudaGraphLaunch" in trace.read()


@pytest.mark.parametrize("precision", ["bf16", "amp"])
def test_generation_replays_cuda_graphs_and_skips_none(gpus, precision):
    keys = ("task=generate", "generate.max_new_tokens=4", "parallel=none", f"precision={precision}")
    result = gpus.benchmark("model=llama", "compile=inductor", "compile.mode=reduce-overhead", *keys)
    assert (result.status, result.compile.cuda_graphs.skips) == ("pass", 0)
    assert result.compile.cuda_graphs.replays >= result.compiled.compiled_calls


def test_a_result_describes_the_gpu(gpus):
    result = gpus.benchmark("model=llama", "compile=none", "precision=fp32")
    known = result.environment
    assert known["tf32"] == {"matmul": False, "convolution": False}
    assert known["device_memory_bytes"] == torch.cuda.get_device_properties(0).total_memory
    assert {"driver", "cudnn"} <= known["versions"].keys() or torch.version.hip
    assert (result.attention_kernels, result.eager.alloc_retries) == (["math"], 0)


def record_a_parallelized_loop(ranks, folder):
    model = distbench.parallelize(stock_model(), "recipe=tuned", "checkpointing=selective")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True), []
    with distbench.record(model, "wandb.mode=disabled", output_dir=folder) as recorder:
        for _ in range(10):
            time.sleep(0.05)
            batch = {key: value.to(ranks.device) for key, value in batch_of(0, ranks.rank).items()}
            with recorder.step(batch):
                losses.append(train_step(model, optimizer, batch))
                time.sleep(0.1)
    return losses


def test_a_users_loop_is_timed_by_the_devices_events(gpus, tmp_path):
    losses, result = gpus.call(record_a_parallelized_loop, tmp_path)[0], load_result(tmp_path)
    assert losses[-1] < losses[0] - 1 and result.compiled.tokens_per_step == 28 * gpus.size
    assert result.compiled.step_ms >= 99 and result.recording.data_wait_ms >= 49
    assert 0 < result.compiled.peak_memory_bytes <= result.compiled.reserved_memory_bytes
