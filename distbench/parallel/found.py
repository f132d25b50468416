"""How somebody else's model is sharded. It never communicates, and reads the private state of both FSDPs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distbench.parallel.mesh import CONTEXT, REPLICATE, SHARD, TENSOR
from distbench.parallel.strategy import local
from distbench.results.record import Sharding


@dataclass(frozen=True)
class Found:
    sharding: Sharding
    device: torch.device
    gathered_dtype: torch.dtype | None = None  # if FSDP casts the weights
    reshards: bool = True
    offloads: bool = False


def find_sharding(model: nn.Module, world_size: int) -> Found:
    parts = list(model.modules())
    if units := [part for part in parts if isinstance(part, FSDPModule)]:
        return _fsdp2(model, units, world_size)
    if wrappers := [part for part in parts if isinstance(part, FullyShardedDataParallel)]:
        return _fsdp1(model, wrappers, world_size)
    weights, kinds = list(model.parameters()), {kind.__name__ for kind in type(model).__mro__}
    ddp = next((part for part in parts if isinstance(part, DistributedDataParallel)), None)
    name = "ddp" if ddp or "DDP" in kinds else "deepspeed" if "DeepSpeedEngine" in kinds else "none"
    tensor = max((each.device_mesh.size() for each in weights if isinstance(each, DTensor)), default=1)
    axes = _with_tensor({REPLICATE: ddp.process_group.size() if ddp else world_size // tensor}, world_size)
    held = sum(local(getattr(each, "ds_tensor", each)).numel() for each in weights)
    device = weights[0].device if weights else torch.device("cpu")
    return Found(Sharding(name, world_size, 0, held, axes=axes), device)


def _with_tensor(axes: dict[str, int], world_size: int) -> dict[str, int]:
    """The ranks that the wrapper does not span work on the same batch."""
    left = world_size // math.prod(axes.values())
    return axes | ({TENSOR: left} if left > 1 else {})


def _fsdp2(model: nn.Module, units: list[Any], world_size: int) -> Found:
    states = dict.fromkeys(unit._get_fsdp_state() for unit in units)  # several modules may share one
    groups = [
        group
        for state in states
        for group in (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        if group is not None
    ]
    widest = max(groups, key=lambda group: group.mesh_info.mesh.size())  # experts have a smaller mesh
    mesh = widest.mesh_info.mesh
    replicas = getattr(widest.mesh_info, "replicate_mesh_size", 1)
    root = mesh._get_root_mesh()
    context = math.prod(root[name].size() for name in root.mesh_dim_names or () if name in ("cp", CONTEXT))
    axes = {REPLICATE: replicas} if replicas > 1 else {}
    axes |= {SHARD: max(1, mesh.size() // replicas // context)} | ({CONTEXT: context} if context > 1 else {})
    axes = _with_tensor(axes, world_size)
    classes = Counter(type(unit).__name__.removeprefix("FSDP") for unit in units)
    held = sum(local(each.sharded_param).numel() for group in groups for each in group.fsdp_params)
    name = "hsdp" if replicas > 1 else "fsdp"
    return Found(
        Sharding(name, world_size, len(states), held, list(axes.values()), dict(classes), axes),
        widest.device,
        widest.mp_policy.param_dtype,
        # The root keeps its weights under either setting, so a model of one unit shows none.
        reshards=len(states) == 1 or any(group.post_forward_mesh_info for group in groups),
        offloads=isinstance(widest.offload_policy, CPUOffloadPolicy),
    )


def _fsdp1(model: nn.Module, units: list[Any], world_size: int) -> Found:
    root, strategy = units[0], units[0].sharding_strategy.name
    shards = root.process_group.size()
    axes = {REPLICATE: root._inter_node_pg.size(), SHARD: shards} if "HYBRID" in strategy else {SHARD: shards}
    axes = _with_tensor({REPLICATE: shards} if strategy == "NO_SHARD" and shards > 1 else axes, world_size)
    classes = Counter(type(unit.module).__name__ for unit in units)
    held = sum(unit._handle.flat_param._sharded_size.numel() for unit in units if unit._handle)
    return Found(
        Sharding(
            "fsdp1" if SHARD in axes else "ddp",
            world_size,
            len(units),
            held,
            list(axes.values()),
            dict(classes),
            axes,
        ),
        root.compute_device,
        root.mixed_precision.param_dtype,
        reshards=strategy not in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2"),
        offloads=root.cpu_offload.offload_params,
    )
