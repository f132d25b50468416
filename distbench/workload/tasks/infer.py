"""One inference step: a forward pass with no labels and no gradients."""

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from distbench.data.batches import Batch
from distbench.data.examples import EXAMPLE_IDS
from distbench.parallel.strategy import local
from distbench.workload.tasks.task import Mark, Observer, Task, unmarked
from distbench.workload.workload import Workload

_LOSS_KEYS = ("labels", "return_loss")


class Inference(Task):
    def __init__(self, model: nn.Module, workload: Workload) -> None:
        super().__init__(model, workload)
        # Now, since FSDP keeps the root's parameters whole after a forward pass.
        self._parameter_bytes = {name: local(p).nbytes for name, p in model.named_parameters()}

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> None:
        with mark("forward"):
            self._forward(batches[0])

    def checked_outputs(self, batches: list[Batch], observer: Observer) -> dict[str, Any]:
        output = self._forward(batches[0], observer.around and observer.around())
        if self.workload.batches.ragged:  # what a model makes of padding means nothing
            output = {"logits": output["logits"].masked_fill_(batches[0][EXAMPLE_IDS][..., None] == 0, 0)}
        return observer.keep(output, "output")

    def _forward(self, batch: Batch, context: AbstractContextManager[Any] | None = None) -> Any:
        if not self.workload.batches.custom:  # whose forward may need every key
            batch = {key: value for key, value in batch.items() if key not in _LOSS_KEYS}
        with torch.no_grad(), context or self.workload.precision.autocast(self.workload.device):
            return self.model(**batch)

    def state_bytes(self, without: Container[str] = ()) -> dict[str, int]:
        return {
            "parameters": sum(size for name, size in self._parameter_bytes.items() if name not in without)
        }
