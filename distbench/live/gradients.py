"""Does in each backward pass what a run's loop does for tensor and expert ranks, so that a user's need not.

Autograd's queue of callbacks is used here alone.
"""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distbench.models.cuts import cuts_of
from distbench.parallel.gradients import complete_gradients, reopen_gradients
from distbench.parallel.mesh import TENSOR
from distbench.runtime.nested import map_tensors
from distbench.workload.workload import Workload


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, on_backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.on_backward = on_backward
        return output.detach() if output.dim() else output.clone()  # a loop may scale its loss in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.on_backward(gradient), None


def completing_gradients(
    forward: Callable[..., Any], model: nn.Module, workload: Workload
) -> Callable[..., Any]:
    mesh, weights, cuts = workload.strategy.mesh, dict(model.named_parameters()), cuts_of(model)
    passes = [-1]

    def on_backward(gradient: Tensor) -> Tensor:
        if passes[0] != (number := torch._C._current_graph_task_id()):
            passes[0] = number
            reopen_gradients(weights, cuts, mesh)
            # FSDP's hook on the same output has queued its last reduction already.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(complete_gradients, weights, cuts, mesh))
        # Tensor ranks all have the whole loss, and their gradients add up.
        return gradient / mesh.size(TENSOR) if mesh.size(TENSOR) > 1 else gradient

    def marked(output: Tensor) -> Tensor:
        return _Output.apply(output, on_backward) if output.requires_grad else output

    def run(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not isinstance(output, MutableMapping):
            return map_tensors(output, marked)
        for key, value in list(output.items()):  # in place, so that it keeps its class
            output[key] = map_tensors(value, marked)
        return output

    return run
