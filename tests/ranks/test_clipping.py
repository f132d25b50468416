"""max_grad_norm: torch's own rule over all shards, and a check that sees a wrong norm."""

from unittest import mock

import pytest
import torch
from ranks_pool import TINY, cpu_ranks, live, run_benchmark

from distbench.accuracy import norm
from distbench.config.compose import load_config
from distbench.parallel import clipping
from distbench.parallel.mesh import SHARD, Mesh
from distbench.views.metrics import history
from distbench.workload.assemble import build_plain
from distbench.workload.prepare import prepare
from distbench.workload.tasks import make_task, train

KEYS = ("model=llama", "compile=none", "max_grad_norm=0.25")


def two_steps(ranks, keys):
    with live(ranks, keys) as (model, workload):
        task = make_task(model, workload)
        return [(task.step(workload.step_batches(step)), task.grad_norm.item())[1] for step in (0, 1)]


def in_one_process(keys, world_size):
    workloads = [prepare(load_config([*TINY, *keys]), cpu_ranks(world_size, r)) for r in range(world_size)]
    model = build_plain(workloads[0], torch.device("cpu"), lambda value: value)
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=1), []
    for step in (0, 1):
        tokens = torch.cat([batch["input_ids"] for each in workloads for batch in each.step_batches(step)])
        model(input_ids=tokens, labels=tokens).loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.parametrize("parallel", ["fsdp", "fsdp1", "ddp", "hsdp"])
def test_the_norm_and_the_step_are_those_of_one_process(request, parallel):
    pool = request.getfixturevalue("quartet" if parallel == "hsdp" else "pair")
    keys = (*KEYS, f"parallel={parallel}", "optimizer=sgd", "learning_rate=1", "grad_accum=2")
    wanted = in_one_process(keys, pool.size)
    assert wanted[0] > 0.5
    assert pool.call(two_steps, keys) == [pytest.approx(wanted, rel=1e-4)] * pool.size


@pytest.mark.parametrize("keys", ["precision=fp16 recipe=tuned", "parallel=ddp max_grad_norm=99"])
def test_it_passes_and_says_what_was_checked(pair, keys):
    result = pair.benchmark(*KEYS, *keys.split())
    assert result.status == "pass"
    assert "the global norm before and after clipping" in result.accuracy.checked[0]
    norms = result.eager.grad_norms
    assert len(norms) == 2 and all(0.5 < each < 5 for each in norms)  # without fp16's loss scale
    assert [row["step/eager_grad_norm"] for row in history(result)] == norms


def each_shard_alone(weights, most, mesh, _copies):
    return clipping.clip_gradients(weights, most, Mesh({}, mesh.ranks))


def without_some_weights(weights, most, mesh, _copies):
    return clipping.clip_gradients([weight for weight in weights if weight.shape != (64, 176)], most, mesh)


def not_applied(weights, most, mesh, _copies):
    return clipping.clip_gradients(weights, 1e9, mesh)


def with_fault(ranks, fault, own_norm_agrees=False):
    with (
        mock.patch.object(train, "clip_gradients", fault),
        mock.patch.object(norm, "_SUMMING_ERROR", 10 if own_norm_agrees else norm._SUMMING_ERROR),
    ):
        return run_benchmark(ranks, [*TINY, *KEYS, "steps=1", "precision=bf16"])


@pytest.mark.parametrize(
    ("arguments", "tensors"),
    [
        ((without_some_weights,), {norm.NORM, norm.CLIPPED}),
        ((not_applied,), {norm.CLIPPED}),
        ((each_shard_alone, True), {norm.NORM}),  # which only the reference can then show
    ],
)
def test_a_wrong_norm_or_a_missing_clip_fails(pair, arguments, tensors):
    accuracy = pair.call(with_fault, *arguments)[0].accuracy
    assert (accuracy.status, accuracy.failed_tensors) == ("fail_accuracy", len(tensors))
    assert accuracy.worst.tensor in tensors
    assert accuracy.stage == ("sharding" if each_shard_alone in arguments else "optimizer")


def test_the_norm_of_a_large_a_complex_and_a_sparse_gradient():
    generator = torch.Generator().manual_seed(0)
    large = torch.randn(2**23 + 5, generator=generator)
    large[: 2**16] *= 100  # after which one long sum in fp32 loses most of the rest
    twice = torch.sparse_coo_tensor([[1, 1]], [3e3, 4e3], (3,), check_invariants=True)
    for gradient in (large, torch.randn(5000, dtype=torch.complex64, generator=generator), twice):
        weight = torch.zeros(gradient.shape, dtype=gradient.dtype)
        weight.grad, mesh = gradient, Mesh({SHARD: 1}, cpu_ranks(1))
        wanted = norm.exact_norm([gradient], mesh)
        assert clipping.clip_gradients([weight], 2.0, mesh).item() == pytest.approx(wanted, rel=1e-5)
        assert norm.exact_norm([weight.grad], mesh) == pytest.approx(2.0, rel=1e-5)
