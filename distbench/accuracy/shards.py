"""Reads sharded gradients and weights. Each rank holds one part of a flattened tensor."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distbench.accuracy.sketch import sketch_part
from distbench.accuracy.tolerance import Sketches
from distbench.parallel.mesh import SHARD
from distbench.parallel.strategy import local
from distbench.workload.tasks.train import Training


def sketch_gradients(task: Training) -> Sketches:
    """Sketches each local shard, and adds up those of one replica. A missing gradient counts as zeros."""
    strategy, shapes, found = task.workload.strategy, _whole_shapes(task), {}
    offsets = strategy.offsets(task.model)
    for name, weight in task.weights.items():
        part = None if weight.grad is None else local(weight.grad)
        shape = shapes[name] + (2,) * weight.is_complex()
        found[f"gradient of {name}"] = sketch_part(part, shape, offsets[name])
    if strategy.mesh.size(SHARD) > 1:
        found = add_over_ranks(found, task.workload.device, strategy.mesh.group(SHARD))
    return {name: each.scaled(1 / task.loss_scale()) for name, each in found.items()}


def add_over_ranks(sketches: Sketches, device: torch.device, group: Any) -> Sketches:
    joined = torch.cat([each.values for each in sketches.values()]).to(device)
    dist.all_reduce(joined, group=group)
    parts = joined.cpu().split([len(each.values) for each in sketches.values()])
    return {
        name: replace(each, values=part) for (name, each), part in zip(sketches.items(), parts, strict=True)
    }


def whole_weights(task: Training) -> dict[str, Tensor]:
    """Gathers the weights as the optimizer has them, for a reference that is about to hold far more."""
    strategy, shapes, weights = task.workload.strategy, _whole_shapes(task), {}
    offsets = strategy.offsets(task.model)
    for name, parameter in (strategy.parameters(task.model) | task.weights).items():
        part, start = local(parameter), offsets[name]
        weights[name] = torch.zeros(shapes[name], dtype=part.dtype, device=task.workload.device)
        weights[name].view(-1)[start : start + part.numel()] = part.flatten()
        if strategy.mesh.size(SHARD) > 1:  # as bytes, so that any dtype works
            dist.all_reduce(weights[name].view(-1).view(torch.uint8), group=strategy.mesh.group(SHARD))
    return weights


def _whole_shapes(task: Training) -> dict[str, tuple[int, ...]]:
    return {name: shape for names, shape in task.workload.parameter_shapes.items() for name in names}
