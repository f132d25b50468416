"""One pass of the model under test in one arm, as sketches of all that it gives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from distbench.accuracy.shards import sketch_gradients
from distbench.accuracy.sketch import sketch, sketch_choices
from distbench.accuracy.tolerance import Sketches
from distbench.data.batches import Batch
from distbench.measure.steps import Stepper
from distbench.models.weights import seed_everything
from distbench.parallel.state import State, restore_state, state_tensors
from distbench.workload.prepare import Workload
from distbench.workload.tasks import Task, make_task
from distbench.workload.tasks.infer import Inference
from distbench.workload.tasks.train import Training

Leader = dict[str, Tensor]  # the logits by which generation chooses; the first pass fills an empty one


def task_for_check(model: nn.Module, workload: Workload, loss_scale: float) -> Task:
    return (
        Training(model, workload, loss_scale)
        if workload.config.task == "train"
        else make_task(model, workload)
    )


def observe(
    stepper: Stepper, arm: str, batches: list[Batch], state: State, leader: Leader, draw: int = 0
) -> Sketches:
    """Runs a step without its optimizer, from `state`. The gradients and the moved state stay behind."""
    task, workload = stepper.task, stepper.workload
    restore_state(task.model, state)
    seed_everything(workload.config.seed, stepper.ranks.rank, draw)
    stepper.job.step(arm)
    if isinstance(task, Training):
        task.optimizer.zero_grad()
        outputs: list[Sketches] = []
        hook = task.model.register_forward_hook(lambda _, __, output: outputs.append(sketch_outputs(output)))
        with hook, stepper.compiler.arm(arm):
            loss = task.backward(batches)
        found = {
            name if len(outputs) == 1 else f"{name} in micro-step {index}": each
            for index, output in enumerate(outputs, start=1)
            for name, each in output.items()
            if name != "loss"
        }
        found |= {"loss": sketch(loss)} | sketch_gradients(task, stepper.ranks)
    else:
        with stepper.compiler.arm(arm):
            found = infer(task.model, workload, batches[0], leader, plain=False)
    return found | sketch_state(task.model, state)


def infer(model: nn.Module, workload: Workload, batch: Batch, leader: Leader, plain: bool) -> Sketches:
    """What the check compares for the tasks that do not train."""
    if workload.config.task == "infer":
        return sketch_outputs(Inference(model, workload).outputs(batch))
    from distbench.measure.generation import logits_by_step  # transformers takes seconds to import

    return {
        name: sketch(logits) for name, logits in logits_by_step(model, workload, batch, plain, leader).items()
    }


def sketch_state(model: nn.Module, since: State) -> Sketches:
    found = {}
    for name, tensor, moved in state_tensors(model, since):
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
