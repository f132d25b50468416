"""The optimizer's first step, held against its formula in fp64.

Adam's first step is the gradient's sign, which rounding flips wherever it is near zero. So the formula
takes the arm's own gradient, which has been judged already.
"""

import math

import torch
from torch import Tensor

from distbench.accuracy.norm import exact_norm, judge_clipping
from distbench.accuracy.sketch import CHUNK_ELEMENTS, as_real
from distbench.accuracy.tolerance import FLOORS, NOISE_MULTIPLE, Reading
from distbench.parallel.strategy import local
from distbench.workload.tasks.train import Training

# AdamW's defaults. Its two moments cancel with their corrections in the first step.
_WEIGHT_DECAY, _EPSILON = 0.01, 1e-8


def judge_update(task: Training, before: dict[str, Tensor]) -> list[Reading]:
    """Takes the step, from the weights in `before` and the gradients that the last pass left."""
    task.unscale()
    gradients = {name: None if w.grad is None else local(w.grad) for name, w in task.weights.items()}
    config, mesh, readings = task.workload.config, task.workload.strategy.mesh, []
    counted = [gradient for name, gradient in gradients.items() if name not in task.copied]
    norm = exact_norm(counted, mesh) if config.max_grad_norm else 0.0
    task.update()  # which clips those gradients in place
    if config.max_grad_norm and task.grad_norm is not None:
        clipped = exact_norm(counted, mesh)
        readings = judge_clipping(task.grad_norm.item(), norm, clipped, config.max_grad_norm)
    del counted  # so that each gradient is freed once it is judged
    return readings + [
        _judge_one(
            name, local(weight), before[name], gradients.pop(name), config.optimizer, config.learning_rate
        )
        for name, weight in task.weights.items()
    ]


def _judge_one(
    name: str, after: Tensor, before: Tensor, gradient: Tensor | None, optimizer: str, rate: float
) -> Reading:
    device = "cpu" if after.device.type == "mps" else after.device
    tensors = (after, before) if gradient is None else (after, before, gradient.to_dense())
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    for chunks in zip(*(as_real(tensor).flatten().split(CHUNK_ELEMENTS) for tensor in tensors), strict=True):
        found, start, *given = (chunk.to(device).double() for chunk in chunks)
        step = _step(start, given[0], optimizer, rate) if given else torch.zeros_like(start)
        exact = start - step
        difference = found - exact
        sums += torch.stack([difference @ difference, exact @ exact, step @ step])
    error, size, update = map(math.sqrt, (sums / max(1, after.numel())).tolist())
    # The update is a few operations on each element, so fp32's own rounding bounds the error.
    rounding = NOISE_MULTIPLE * torch.finfo(torch.float32).eps / 2 * size
    rounding += torch.finfo(torch.float32).tiny  # below it, fp32 loses its digits or becomes 0
    return Reading(f"updated {name}", "error", error, rounding + FLOORS[torch.float32] * update)


def _step(weight: Tensor, gradient: Tensor, optimizer: str, rate: float) -> Tensor:
    if optimizer == "sgd":
        return rate * gradient
    return (
        gradient.div((gradient * gradient).sqrt_().add_(_EPSILON))
        .add_(weight, alpha=_WEIGHT_DECAY)
        .mul_(rate)
    )
