"""What tensor and expert parallelism leave to do to the gradients, once FSDP has reduced them."""

from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from distbench.models.cuts import Cuts, cut_by
from distbench.parallel.mesh import EXPERT, TENSOR, Mesh
from distbench.parallel.strategy import local

BUCKET_ELEMENTS = 2**23


def complete_gradients(weights: Mapping[str, Tensor], cuts: Cuts, mesh: Mesh) -> None:
    """Runs once a step, after the last micro-step, so that accumulation cannot repeat either part."""
    if mesh.size(TENSOR) == mesh.size(EXPERT) == 1:
        return
    gradients = {name: local(weight.grad) for name, weight in weights.items() if weight.grad is not None}
    if mesh.size(TENSOR) > 1:
        # Of a weight that they all hold, as a norm's, each tensor rank has seen only its tokens or heads.
        cut = cut_by(TENSOR, cuts)
        _add_over_ranks([each for name, each in gradients.items() if name not in cut], mesh)
    # An expert has summed over the batches of all its expert ranks, and FSDP averaged only over the rest.
    if stacks := [gradients[name] for name in gradients.keys() & cut_by(EXPERT, cuts)]:
        torch._foreach_div_(stacks, mesh.size(EXPERT))


def reopen_gradients(weights: Mapping[str, Tensor], cuts: Cuts, mesh: Mesh) -> None:
    """Prepares complete gradients for a further backward pass, after which they are completed again."""
    gradients = {name: local(weight.grad) for name, weight in weights.items() if weight.grad is not None}
    if mesh.size(TENSOR) > 1 and (
        whole := [gradients[name] for name in gradients.keys() - cut_by(TENSOR, cuts)]
    ):
        torch._foreach_div_(whole, mesh.size(TENSOR))
    if stacks := [gradients[name] for name in gradients.keys() & cut_by(EXPERT, cuts)]:
        torch._foreach_mul_(stacks, mesh.size(EXPERT))


def counted_elsewhere(weights: Mapping[str, Tensor], cuts: Cuts, mesh: Mesh) -> set[str]:
    """The weights that this rank leaves out of a sum over all, since the first tensor rank has them too."""
    return weights.keys() - cut_by(TENSOR, cuts) if mesh.coordinate(TENSOR) else set()


def _add_over_ranks(gradients: list[Tensor], mesh: Mesh) -> None:
    for bucket in _buckets([each for each in gradients if each.numel()]):
        if len(bucket) == 1:
            dist.all_reduce(bucket[0], group=mesh.group(TENSOR))
            continue
        joined = torch.cat([each.flatten() for each in bucket])
        dist.all_reduce(joined, group=mesh.group(TENSOR))
        parts = joined.split([each.numel() for each in bucket])
        torch._foreach_copy_(bucket, [part.view_as(each) for part, each in zip(parts, bucket, strict=True)])


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    elements = 0
    for gradient in gradients:
        if bucket and elements + gradient.numel() > BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(gradient)
        elements += gradient.numel()
    if bucket:
        yield bucket
