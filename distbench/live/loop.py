"""What a user's training loop may need beside `parallelize`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from distbench.errors import BadInput
from distbench.live.handle import needed_handle
from distbench.models.cuts import cuts_of
from distbench.parallel.clipping import clip_gradients
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.gradients import counted_elsewhere
from distbench.recipe.early_updates import EarlyUpdates


def data_rank(model: nn.Module) -> tuple[int, int]:
    """Returns (which part of the data this rank takes, how many parts there are)."""
    mesh = needed_handle(model, "data_rank").workload.strategy.mesh
    return mesh.dp_rank, mesh.dp_size


def clip_grad_norm(model: nn.Module, max_norm: float) -> Tensor:
    """Clips the gradients of all ranks together, on any mesh. Returns their norm before that."""
    handle = needed_handle(model, "clip_grad_norm")
    strategy = handle.workload.strategy
    weights = dict(model.named_parameters())
    copied = counted_elsewhere(weights, cuts_of(model), strategy.mesh)
    counted = [weight for name, weight in weights.items() if name not in copied]
    return clip_gradients(counted, max_norm, strategy.mesh, [weights[name] for name in copied])


@contextmanager
def optimizer_in_backward(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Goes around one forward and one backward pass, in place of `optimizer.step()` and `zero_grad()`.

    Each FSDP unit is stepped as soon as its gradients are reduced, and they are freed at once.
    """
    handle = needed_handle(model, "optimizer_in_backward")
    workload = handle.workload
    config, strategy, layout = workload.config, workload.strategy, workload.layout
    by_block = config.compile.scope == "block" and layout.blocks and not layout.has_units_in_blocks
    needs = {
        "parallel=fsdp": isinstance(strategy, FSDP2) and config.parallel.name == "fsdp",
        "parallel.tensor and expert at 1": config.parallel.tensor == config.parallel.expert == 1,
        "units outside the compiled graphs": config.compile.name == "none" or by_block,
        "bf16 or fp32": not workload.precision.scales_loss,
        "no parallel.cpu_offload": not config.parallel.cpu_offload,
    }
    if lack := next((need for need, met in needs.items() if not met), None):
        raise BadInput(f"optimizer_in_backward needs {lack}")
    handle.steps_in_backward = True
    strategy.reshard(model)
    stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight in stepped and weight.requires_grad
    }
    others = [weight for weight in stepped - set(weights.values()) if weight.requires_grad]
    if others:
        raise BadInput("optimizer_in_backward needs an optimizer that has only this model's weights")
    early = EarlyUpdates(optimizer, weights, strategy.units(model))
    with early.during():
        yield
    early.finish()
    optimizer.zero_grad()
