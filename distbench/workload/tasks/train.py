"""One training step: forward, the real loss, backward and the optimizer."""

from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from distbench.data.batches import Batch
from distbench.data.labels import weigh
from distbench.errors import BadInput
from distbench.models.blueprint import loss_of
from distbench.parallel.clipping import clip_gradients
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.gradients import complete_gradients
from distbench.parallel.mesh import TENSOR
from distbench.parallel.strategy import local_bytes
from distbench.recipe.apply import begin_micro_step
from distbench.recipe.early_updates import EarlyUpdates
from distbench.workload.tasks.task import Mark, Observer, Task, unmarked
from distbench.workload.workload import Workload

_HALF = (torch.float16, torch.bfloat16)


class Training(Task):
    optimizer: torch.optim.Optimizer

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        super().__init__(model, workload)
        config, strategy = workload.config, workload.strategy
        strategy.reshard(model)  # or the optimizer would hold whole parameters that the model drops
        trainable = {name: p for name, p in strategy.parameters(model).items() if p.requires_grad}
        # Without FSDP, half-precision weights need fp32 masters here, or small updates round away.
        self.weights = {name: p.detach().float() if p.dtype in _HALF else p for name, p in trainable.items()}
        self._copies = [
            (p, self.weights[name]) for name, p in trainable.items() if self.weights[name] is not p
        ]
        kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.SGD
        fused = "fused_optimizer" in workload.recipe.levers or None  # False would also forbid foreach
        # One kernel cannot take shards of two meshes.
        lines = strategy.shard_lines(model)
        groups = [
            {"params": [weight for name, weight in self.weights.items() if lines[name] == line]}
            for line in dict.fromkeys(map(lines.__getitem__, self.weights))
        ]
        self.optimizer = kind(groups, lr=config.learning_rate, fused=fused)
        scaled = workload.precision.scales_loss
        self.scaler = strategy.grad_scaler(workload.device.type, workload.loss_scale, enabled=scaled)
        self._unscaled = False
        # The check may try this recipe with another strategy.
        early = "optimizer_in_backward" in workload.recipe.levers and isinstance(strategy, FSDP2)
        self._early = EarlyUpdates(self.optimizer, self.weights, strategy.units(model)) if early else None

    @classmethod
    def prepare(cls, workload: Workload, module: nn.Module) -> Workload:
        if not workload.facts.trainable_parameters:
            cause = ", since model.freeze matches them all" * bool(workload.config.model.freeze)
            raise BadInput(f"model={workload.facts.name} has no parameters to train{cause}")
        return workload

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> Tensor:
        with self.updating_early():
            loss = self.backward(batches, mark)
        with mark("optimizer"):
            self.update()
        return loss

    def updating_early(self, keep_gradients: bool = False) -> AbstractContextManager[None]:
        """Lets the body's backward pass move the weights, if the recipe says so. `update` must follow."""
        return self._early.during(keep_gradients) if self._early else nullcontext()

    def backward(self, batches: list[Batch], mark: Mark = unmarked) -> Tensor:
        losses, shares, strategy = [], None, self.workload.strategy
        tensor_ranks = strategy.mesh.size(TENSOR)
        if self.workload.labelling:
            batches, shares = weigh(batches, self.workload.labelling, strategy.ranks.world_size)
        for index, batch in enumerate(batches, start=1):
            sync = strategy.settings.sync_micro_steps or index == len(batches)
            begin_micro_step(self.model, self.workload.recipe, last=index == len(batches))
            with nullcontext() if sync else strategy.no_sync(self.model):
                with mark("forward"), self.workload.precision.autocast(self.workload.device):
                    loss = loss_of(self.model(**batch))
                    loss = loss / len(batches) if shares is None else loss * shares[index - 1]
                with mark("backward"):
                    # Tensor ranks all have the whole loss, and their gradients add up.
                    self.scaler.scale(loss / tensor_ranks if tensor_ranks > 1 else loss).backward()
                    if index == len(batches):
                        complete_gradients(self.weights, self.cuts, strategy.mesh)
            losses.append(loss.detach())
        for parameter, master in self._copies:
            master.grad = None if parameter.grad is None else parameter.grad.float()
            parameter.grad = None
        return torch.stack(losses).sum()

    def unscale(self) -> None:
        """Takes the loss scale out of the gradients, once a step."""
        if not self._unscaled:
            self.scaler.unscale_(self.optimizer)
        self._unscaled = True

    def update(self) -> None:
        if most := self.workload.config.max_grad_norm:
            self.unscale()
            counted = [weight for name, weight in self.weights.items() if name not in self.copied]
            copies = [weight for name, weight in self.weights.items() if name in self.copied]
            self.grad_norm = clip_gradients(counted, most, self.workload.strategy.mesh, copies)
        self._unscaled = False
        if self._early:
            self._early.finish()
        else:
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for parameter, master in self._copies:
                parameter.copy_(master)

    def checked_outputs(self, batches: list[Batch], observer: Observer) -> dict[str, Any]:
        """Also leaves the gradients in `weights`."""
        self.optimizer.zero_grad()
        kept: list[dict[str, Any]] = []
        with self.model.register_forward_hook(lambda _, __, out: kept.append(observer.keep(out, "output"))):
            loss = self.backward(batches)
        found = {
            name if len(kept) == 1 else f"{name} in micro-step {index}": each
            for index, outputs in enumerate(kept, start=1)
            for name, each in outputs.items()
            if name != "loss"
        }
        return found | observer.keep(loss, "loss")

    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    def state_bytes(self, without: Container[str] = ()) -> dict[str, int]:
        """Gradients are freed between steps, so they count as the weights they match.

        Of those that are used up in backward, only one unit's exist at a time.
        """
        parameters = self.workload.strategy.parameters(self.model)
        weights = [weight for name, weight in self.weights.items() if name not in without]
        state = [value for weight in weights for value in self.optimizer.state.get(weight, {}).values()]
        moments = [value for value in state if torch.is_tensor(value) and value.dim()]
        return {
            "parameters": local_bytes(p for name, p in parameters.items() if name not in without),
            "gradients": max(map(local_bytes, self._early.by_unit.values() if self._early else [weights])),
            "optimizer": local_bytes([*moments, *(master for _, master in self._copies)]),
        }
