"""parallel=ddp: a whole replica on each rank, whose gradients are averaged."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distbench.errors import UNUSED_UNDER_DDP, ModelFault
from distbench.parallel.state import State
from distbench.parallel.strategy import Strategy, Unfilled, local_bytes

PROBED_BATCHES = 16  # a run with the default steps draws 12


class DDP(Strategy):
    def apply(self, model: Unfilled) -> nn.Module:
        module = super().apply(model)
        # DDP fails on unused parameters unless told, and telling it without need slows each step.
        unused = any(self.ranks.gather(self.settings.find_unused_parameters or model.has_unused_parameters()))
        return DistributedDataParallel(module, find_unused_parameters=unused, gradient_as_bucket_view=True)

    def keep_buffers_apart(self, model: Any) -> None:
        model.broadcast_buffers = False

    def check_step(self, model: Any, optimizer: torch.optim.Optimizer | None) -> None:
        # DDP itself speaks only in the next step, which never comes if a peer still waits for this one.
        try:
            model._check_reducer_finalized()
        except RuntimeError as error:
            raise ModelFault(UNUSED_UNDER_DDP) from error

    def modules(self, model: Any) -> dict[str, nn.Module]:
        return super().modules(model.module)

    def parameters(self, model: Any) -> dict[str, nn.Parameter]:
        return super().parameters(model.module)

    def bucket_bytes(self, model: nn.Module) -> int:
        return local_bytes(parameter for parameter in model.parameters() if parameter.requires_grad)

    def label(self, model: nn.Module) -> tuple[str, list[int] | None]:
        return "ddp" if isinstance(model, DistributedDataParallel) else "none", None


def has_unused_parameters(
    module: nn.Module, loss_of: Callable[[Any], Tensor], batches: Iterator[Any]
) -> bool:
    """Whether one of the first batches leaves out a trainable parameter. The state stays as it is."""
    state = State(module)
    loss = loss_of(next(batches))
    reached = _leaves(loss)
    # Only backward finds the parameters inside a reentrant checkpoint. Later passes need only be alike.
    loss.backward()
    unused = any(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    module.zero_grad()
    reached &= set(module.parameters())
    later = islice(batches, PROBED_BATCHES - 1)
    unused = unused or any(not reached <= _leaves(loss_of(batch)) for batch in later)
    state.restore()
    return unused


def _leaves(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


STRATEGY = DDP
