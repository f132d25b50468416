"""One pass of the model under test in one arm, as sketches of all that it gives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from distbench.accuracy.shards import sketch_gradients
from distbench.accuracy.sketch import sketch, sketch_choices
from distbench.accuracy.tolerance import Sketches
from distbench.data.batches import Batch
from distbench.measure.steps import Harness
from distbench.models.weights import seed_everything
from distbench.parallel.state import State
from distbench.workload.tasks.task import Leader, Observer, Task
from distbench.workload.tasks.train import Training


def observe(
    task: Task, harness: Harness, arm: str, batches: list[Batch], state: State, leader: Leader, draw: int = 0
) -> Sketches:
    """Runs a step without its optimizer, from `state`. The gradients and the moved state stay behind."""
    state.restore()
    seed_everything(task.workload.config.seed, task.workload.dp_rank, draw)
    with harness.arm(arm):
        found = task.checked_outputs(batches, Observer(sketch_outputs, leader))
    if isinstance(task, Training):
        found |= sketch_gradients(task)
    return found | sketch_state(state)


def sketch_state(since: State) -> Sketches:
    found = {}
    for name, tensor, moved in since.tensors():
        kind = "state" if tensor.is_floating_point() or tensor.is_complex() else "integer state"
        found[f"{kind} {name}"] = dataclasses.replace(sketch(tensor), resting=not moved)
    return found


def sketch_outputs(output: Any, name: str = "output") -> Sketches:
    """Sketches the tensors in a model's output, however nested."""
    if isinstance(output, Tensor):
        if output.is_floating_point() or output.is_complex():
            return {name: sketch(output)} if output.numel() else {}
        return {f"integer {name}": sketch_choices(output)} if output.numel() else {}
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {entry.name: getattr(output, entry.name) for entry in dataclasses.fields(output)}
    if not isinstance(output, Mapping | list | tuple):
        return {}
    found: Sketches = {}
    for key, value in output.items() if isinstance(output, Mapping) else enumerate(output):
        found |= sketch_outputs(value, "loss" if (name, key) == ("output", "loss") else f"{name} {key}")
    return found
