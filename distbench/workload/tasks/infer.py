"""One inference step: a forward pass with no labels and no gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distbench.data.batches import Batch
from distbench.parallel.strategy import local_bytes
from distbench.workload.prepare import Workload
from distbench.workload.tasks.train import Mark, unmarked

_LOSS_KEYS = ("labels", "return_loss")


@dataclass(frozen=True)
class Decoded:
    """What one step of generation made on one rank."""

    tokens: int  # real ones, in all sequences
    sequences: int
    token_ms: list[float]  # when each pass had chosen its tokens, from the start of the step


def without_labels(batch: Batch, workload: Workload) -> Batch:
    """A custom batch stays whole, since its forward may need every key."""
    if workload.batches.custom:
        return batch
    return {key: value for key, value in batch.items() if key not in _LOSS_KEYS}


class Inference:
    def __init__(self, model: nn.Module, workload: Workload) -> None:
        self.model = model
        self.workload = workload
        # Now, since FSDP keeps the root's parameters whole after a forward pass.
        self._parameter_bytes = local_bytes(model.parameters())

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> None:
        with mark("forward"):
            self.outputs(batches[0])

    def outputs(self, batch: Batch) -> Mapping[str, Any]:
        with torch.no_grad(), self.workload.precision.autocast(self.workload.device):
            return self.model(**without_labels(batch, self.workload))

    def decoded(self) -> Decoded | None:
        return None

    def loss_scale(self) -> float:
        return 1.0

    def state_bytes(self) -> dict[str, int]:
        return {"parameters": self._parameter_bytes}
