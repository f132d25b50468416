"""The toy model with faults that gate.py switches on through the environment.

The config stays the same, as it does when an upgrade brings the fault.
"""

import os
import time
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distbench.models import toy

batch = toy.batch
_SLOW_DOWN = float(os.environ.get("PLANTED_SLOW_DOWN", 0))
_ballast = torch.zeros(int(os.environ.get("PLANTED_BYTES", 0)), dtype=torch.uint8, device="cpu")
_starts: list[float] = []


class BrokenBlock(toy.ToyBlock):
    def forward(self, hidden: Tensor) -> Tensor:
        wide = torch.nn.functional.gelu(self.up(hidden))
        torch._dynamo.graph_break()
        return hidden + self.down(wide)


def build() -> toy.Toy:
    model = toy.build(width=128, layers=4)
    model.register_forward_pre_hook(lambda *_: _starts.append(time.perf_counter()))
    if os.environ.get("PLANTED_GRAPH_BREAK"):
        model.blocks[0] = BrokenBlock(model.config.width)
    return model


def _spin(*_: Any) -> None:
    """Lengthens each step by a share of the time since its forward pass began."""
    now = time.perf_counter()
    end = now + _SLOW_DOWN * (now - _starts[-1])
    while time.perf_counter() < end:
        pass


register_optimizer_step_post_hook(_spin)
