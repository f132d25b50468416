"""One training step: forward, the real loss, backward and the optimizer."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from distbench.config.schema import Config
from distbench.data.batches import Batch
from distbench.data.labels import weigh
from distbench.models.blueprint import loss_of
from distbench.parallel import strategy as parallel
from distbench.workload.prepare import Workload

Mark = Callable[[str], AbstractContextManager[Any]]  # labels a part of a step for the profiler
FIRST_LOSS_SCALE = 2.0**16
_HALF = (torch.float16, torch.bfloat16)


def unmarked(_part: str) -> AbstractContextManager[Any]:
    return nullcontext()


def make_optimizer(
    parameters: Iterable[Tensor], config: Config, fused: bool = False
) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.SGD
    return kind(parameters, lr=config.learning_rate, fused=fused or None)  # False would also forbid foreach


class Training:
    def __init__(self, model: nn.Module, workload: Workload, loss_scale: float = FIRST_LOSS_SCALE) -> None:
        self.model = model
        self.workload = workload
        parallel.reshard(model)  # or the optimizer would hold whole parameters that the model drops
        trainable = {name: p for name, p in parallel.plain_parameters(model).items() if p.requires_grad}
        # Without FSDP, half-precision weights need fp32 masters here, or small updates round away.
        self.weights = {name: p.detach().float() if p.dtype in _HALF else p for name, p in trainable.items()}
        self._copies = [
            (p, self.weights[name]) for name, p in trainable.items() if self.weights[name] is not p
        ]
        fused = "fused_optimizer" in workload.tuning.levers
        self.optimizer = make_optimizer(self.weights.values(), workload.config, fused)
        scaler = ShardedGradScaler if isinstance(model, FullyShardedDataParallel) else torch.amp.GradScaler
        self.scaler = scaler(workload.device.type, loss_scale, enabled=workload.precision.scales_loss)

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> Tensor:
        """Returns the loss without waiting for the device."""
        loss = self.backward(batches, mark)
        with mark("optimizer"):
            self.update()
        return loss

    def backward(self, batches: list[Batch], mark: Mark = unmarked) -> Tensor:
        losses, shares = [], None
        if self.workload.labelling:
            batches, shares = weigh(batches, self.workload.labelling)
        for index, batch in enumerate(batches, start=1):
            sync = self.workload.config.parallel.sync_micro_steps or index == len(batches)
            with nullcontext() if sync else parallel.without_gradient_sync(self.model):
                with mark("forward"), self.workload.precision.autocast(self.workload.device):
                    loss = loss_of(self.model(**batch))
                    loss = loss / len(batches) if shares is None else loss * shares[index - 1]
                with mark("backward"):
                    self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        for parameter, master in self._copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        return torch.stack(losses).sum()

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for parameter, master in self._copies:
                parameter.copy_(master)

    def decoded(self) -> None:
        return None

    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    def state_bytes(self) -> dict[str, int]:
        """This rank's share. Gradients are freed between steps, so they count as the weights they match."""
        state = [value for entry in self.optimizer.state.values() for value in entry.values()]
        moments = [value for value in state if torch.is_tensor(value) and value.dim()]
        return {
            "parameters": parallel.local_bytes(self.model.parameters()),
            "gradients": parallel.local_bytes(self.weights.values()),
            "optimizer": parallel.local_bytes([*moments, *(master for _, master in self._copies)]),
        }
