"""Reads sharded gradients and weights. Each rank holds one run of a flattened tensor, or of a cut of it."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distbench.accuracy.sketch import placed_chunks, sketch_cut, sketch_part
from distbench.accuracy.tolerance import Sketches
from distbench.parallel.strategy import local
from distbench.workload.tasks.train import Training


def sketch_gradients(task: Training) -> Sketches:
    """Sketches each local shard, and adds up those of one replica. A missing gradient counts as zeros."""
    strategy, shapes, found = task.workload.strategy, _whole_shapes(task), {}
    offsets = strategy.offsets(task.model)
    for name, weight in task.weights.items():
        part = None if weight.grad is None else local(weight.grad)
        shape = shapes[name] + (2,) * weight.is_complex()
        if cuts := task.cuts.get(name):
            found[name] = sketch_cut(part, shape, offsets[name], cuts)
        else:
            found[name] = sketch_part(part, shape, offsets[name])
    spread = _lines_of_parts(task)
    for line in dict.fromkeys(line for name in found for line in spread[name]):
        parts = {name: each for name, each in found.items() if line in spread[name]}
        found |= add_over_ranks(parts, task.workload.device, strategy.mesh.group(line))
    return {f"gradient of {name}": each.scaled(1 / task.loss_scale()) for name, each in found.items()}


def _lines_of_parts(task: Training) -> dict[str, list[str]]:
    """For each parameter, the lines of the mesh along which the ranks hold different parts of it."""
    strategy = task.workload.strategy
    return {
        name: [
            line
            for line in (shards, *(cut.axis for cut in task.cuts.get(name, ())))
            if strategy.mesh.size(line) > 1
        ]
        for name, shards in strategy.shard_lines(task.model).items()
    }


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
    offsets, spread = strategy.offsets(task.model), _lines_of_parts(task)
    for name, parameter in (strategy.parameters(task.model) | task.weights).items():
        part, start = local(parameter), offsets[name]
        weights[name] = torch.zeros(shapes[name], dtype=part.dtype, device=task.workload.device)
        flat = weights[name].view(-1)
        if cuts := task.cuts.get(name):
            for chunk, positions in placed_chunks(part.to(flat.device), shapes[name], start, cuts):
                flat[positions] = chunk
        else:
            flat[start : start + part.numel()] = part.flatten()
        for line in spread[name]:  # as bytes, so that any dtype works
            dist.all_reduce(flat.view(torch.uint8), group=strategy.mesh.group(line))
    return weights


def _whole_shapes(task: Training) -> dict[str, tuple[int, ...]]:
    return {name: shape for names, shape in task.workload.parameter_shapes.items() for name in names}
