"""Clips gradients by their global norm, however they are sharded."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from distbench.parallel.mesh import SHARDS, TENSOR, Mesh
from distbench.parallel.strategy import local

_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_RUN_ELEMENTS = 2**12


def clip_gradients(
    weights: Iterable[Tensor], most: float, mesh: Mesh, copies: Iterable[Tensor] = ()
) -> Tensor:
    """Returns the norm before clipping. It never waits for the device, unless the gradients are offloaded.

    `copies` are further weights, which are clipped here and counted on another rank.
    """
    gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
    foreach = mesh.ranks.device.type != "mps"
    pieces = [piece for gradient in gradients for piece in _pieces(gradient) if piece.numel()]
    square = get_total_norm(pieces, foreach=foreach).to(mesh.ranks.device, torch.float32).square()
    for line in (SHARDS, TENSOR):  # replicas have the same gradients by now
        if mesh.size(line) > 1:
            dist.all_reduce(square, group=mesh.group(line))
    norm = square.sqrt()
    gradients += [local(weight.grad) for weight in copies if weight.grad is not None]
    if gradients:
        factor = (most / (norm + _EPSILON)).clamp(max=1).to(gradients[0].device)
        torch._foreach_mul_([each._values() if each.is_sparse else each for each in gradients], factor)
    return norm


def _pieces(gradient: Tensor) -> list[Tensor]:
    """Tensors with the same norm together. A CPU sums in one long run, and is 0.5% off at 30M elements."""
    gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
    if gradient.device.type != "cpu" or gradient.numel() <= _RUN_ELEMENTS:
        return [gradient]
    flat = gradient.flatten()
    whole = len(flat) - len(flat) % _RUN_ELEMENTS
    return [torch.linalg.vector_norm(flat[:whole].view(-1, _RUN_ELEMENTS), dim=1), flat[whole:]]
