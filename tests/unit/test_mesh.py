"""The mesh of each strategy, which needs no process group."""

import pytest
import torch

from distbench.config.compose import choices
from distbench.config.schema import ParallelConfig
from distbench.config.strategies import STRATEGIES
from distbench.parallel.mesh import EXPERT_SHARDS, LINES, REPLICATE, SHARD, SHARDS, Mesh
from distbench.parallel.strategy import make_strategy
from distbench.runtime.ranks import Ranks


def one_of_512(rank):
    return Ranks(rank, 512, 8, torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "axes"),
    [
        (ParallelConfig("fsdp"), {SHARD: 512}),
        (ParallelConfig("fsdp1"), {SHARD: 512}),
        (ParallelConfig("hsdp"), {REPLICATE: 64, SHARD: 8}),
        (ParallelConfig("hsdp", replicate=4), {REPLICATE: 4, SHARD: 128}),
        (ParallelConfig("ddp"), {REPLICATE: 512}),
        (ParallelConfig("none"), {REPLICATE: 512}),
    ],
)
def test_each_rank_takes_a_batch_of_its_own(settings, axes):
    meshes = [make_strategy(settings, one_of_512(rank)).mesh for rank in range(512)]
    assert list(meshes[0].axes.items()) == list(axes.items())
    assert [(mesh.dp_rank, mesh.dp_size) for mesh in meshes] == [(rank, 512) for rank in range(512)]


def test_ranks_that_differ_only_along_another_axis_take_the_same_batch():
    meshes = [Mesh({REPLICATE: 2, SHARD: 32, "tp": 8}, one_of_512(rank)) for rank in range(512)]
    assert [(mesh.dp_rank, mesh.dp_size) for mesh in meshes] == [(rank // 8, 64) for rank in range(512)]
    assert [meshes[300].coordinate(axis) for axis in (REPLICATE, SHARD, "tp", "absent")] == [1, 5, 4, 0]
    assert [meshes[300].members(axis)[:2] for axis in (REPLICATE, SHARD, "tp")] == [
        [44, 300],
        [260, 268],
        [296, 297],
    ]


def test_the_lines_of_a_mesh_with_every_axis():
    mesh = make_strategy(
        ParallelConfig("hsdp", replicate=2, tensor=4, context=2, expert=8), one_of_512(301)
    ).mesh
    assert mesh.axes == {REPLICATE: 2, SHARD: 32, "context": 2, "tensor": 4}
    assert (mesh.dp_rank, mesh.dp_size, mesh.ranks_a_batch) == (37, 64, 8)
    assert mesh.members("tensor") == [300, 301, 302, 303]
    assert mesh.members("context") == [297, 301]
    assert mesh.members("expert") == list(range(261, 320, 8))
    assert mesh.members(SHARDS) == list(range(257, 512, 4))
    assert mesh.members(EXPERT_SHARDS) == [297, 301, 361, 365, 425, 429, 489, 493]
    assert all(mesh.members(line)[mesh.coordinate(line)] == 301 for line in LINES)


def test_a_replica_takes_as_many_nodes_as_its_degrees_need():
    mesh = make_strategy(ParallelConfig("hsdp", tensor=2, expert=16), one_of_512(0)).mesh
    assert mesh.axes == {REPLICATE: 16, SHARD: 16, "tensor": 2}


def test_each_registered_strategy_has_its_key():
    assert sorted(STRATEGIES) == choices("parallel")
