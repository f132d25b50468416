"""Reads sharded gradients and weights. FSDP gives each rank one stretch of a flattened tensor, in order."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distbench.accuracy.sketch import sketch_part
from distbench.accuracy.tolerance import Sketches
from distbench.config.schema import SHARDED
from distbench.parallel import strategy as parallel
from distbench.runtime.ranks import Ranks
from distbench.workload.prepare import Workload
from distbench.workload.tasks.train import Training


@dataclass(frozen=True)
class _Shards:
    """The ranks that hold one copy of the model between them. Each copy is judged by itself."""

    count: int
    group: Any
    shapes: dict[str, tuple[int, ...]]  # of the whole parameters
    starts: dict[str, int]  # where this rank's stretch of each parameter begins


def sketch_gradients(task: Training, ranks: Ranks) -> Sketches:
    """Sketches each local shard, and adds up the sketches. A parameter without a gradient has zeros."""
    shards = _find_shards(task.model, task.workload, ranks)
    found = {}
    for name, weight in task.weights.items():
        part = None if weight.grad is None else parallel.local(weight.grad)
        shape = shards.shapes[name] + (2,) * weight.is_complex()
        found[f"gradient of {name}"] = sketch_part(part, shape, shards.starts[name])
    if shards.count > 1:
        found = add_over_ranks(found, ranks.device, shards.group)
    return {name: each.scaled(1 / task.loss_scale()) for name, each in found.items()}


def add_over_ranks(sketches: Sketches, device: torch.device, group: Any) -> Sketches:
    joined = torch.cat([each.values for each in sketches.values()]).to(device)
    dist.all_reduce(joined, group=group)
    parts = joined.cpu().split([len(each.values) for each in sketches.values()])
    return {
        name: replace(each, values=part) for (name, each), part in zip(sketches.items(), parts, strict=True)
    }


def whole_weights(task: Training, ranks: Ranks) -> dict[str, Tensor]:
    """The weights as the optimizer has them, for a reference that is about to hold far more."""
    shards = _find_shards(task.model, task.workload, ranks)
    weights = {}
    for name, parameter in (parallel.plain_parameters(task.model) | task.weights).items():
        part, start = parallel.local(parameter), shards.starts[name]
        weights[name] = torch.zeros(shards.shapes[name], dtype=part.dtype, device=ranks.device)
        weights[name].view(-1)[start : start + part.numel()] = part.flatten()
        if shards.count > 1:
            dist.all_reduce(weights[name].view(-1).view(torch.uint8), group=shards.group)  # any dtype
    return weights


def _find_shards(model: nn.Module, workload: Workload, ranks: Ranks) -> _Shards:
    parallel.reshard(model)
    parameters = parallel.plain_parameters(model)
    shapes = {name: shape for names, shape in workload.parameter_shapes.items() for name in names}
    strategy = workload.config.parallel.name
    count = workload.mesh_shape[-1] if strategy in SHARDED else 1
    if count == 1:
        return _Shards(1, None, shapes, dict.fromkeys(parameters, 0))
    group = None
    if strategy == "hsdp":
        group = parallel.device_mesh(ranks.device.type, workload.mesh_shape).get_group("shard")
    place = dist.get_rank(group)
    sizes = torch.zeros(count, len(parameters), dtype=torch.long)
    sizes[place] = torch.tensor([parallel.local(parameter).numel() for parameter in parameters.values()])
    sizes = sizes.to(ranks.device)
    dist.all_reduce(sizes, group=group)
    return _Shards(count, group, shapes, dict(zip(parameters, sizes[:place].sum(0).tolist(), strict=True)))
