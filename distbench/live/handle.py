"""What `parallelize` has done to a model, which stays with that model."""

from dataclasses import dataclass

from torch import nn

from distbench.compile.compiler import Compiler
from distbench.config.live_keys import LOSS_LEVERS
from distbench.errors import BadInput
from distbench.live.twin import unwrapped
from distbench.workload.workload import Workload

HANDLE = "_distbench_handle"


@dataclass
class Handle:
    workload: Workload  # its batches only served the probes
    compiler: Compiler
    stock: nn.Module  # without weights, and as it was before any transform
    wrapper: nn.Module  # what the strategy's methods take
    steps_in_backward: bool = False
    took_own_loss: bool = False  # a loop that always wants the logits never does

    @property
    def levers(self) -> list[str]:
        """Those that have acted."""
        own = [each for each in self.workload.recipe.levers if self.took_own_loss or each not in LOSS_LEVERS]
        return own + ["optimizer_in_backward"] * self.steps_in_backward


def handle_of(model: nn.Module) -> Handle | None:
    return vars(unwrapped(model)).get(HANDLE)


def needed_handle(model: nn.Module, function: str) -> Handle:
    if isinstance(model, nn.Module) and (handle := handle_of(model)):
        return handle
    raise BadInput(f"distbench.{function} takes a model that distbench.parallelize has returned")
