"""The output head and its cross-entropy, a chunk of tokens at a time, so that all logits never exist."""

import math
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.config.schema import Config
from distbench.data.batches import IGNORED_LABEL
from distbench.data.labels import targets_of
from distbench.parallel.mesh import TENSOR
from distbench.parallel.vocabulary import (
    Kernel,
    Vocabulary,
    exponentiate,
    hits_of,
    summed_loss,
    to_gradients,
    vocabulary_of,
)
from distbench.recipe.ends import HeadLoss
from distbench.recipe.levers import ALIGNED_COLUMNS, LEAST_CHUNK_TOKENS
from distbench.runtime.fake import FakeTensor
from distbench.runtime.operators import count_flops
from distbench.transforms.transform import Site, Transform

MOST_CHUNKS = 8  # each one rounds a half-precision gradient once more
PADDED_COLUMNS = 64


@dataclass(frozen=True)
class Chunking:
    """How a head's loss is taken."""

    loss: HeadLoss
    kernel: Kernel = exponentiate
    vocabulary: Vocabulary | None = None
    labelled_only: bool = False
    padded: bool = False


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply) if config.recipe == "tuned" else None


def _apply(site: Site) -> None:
    head, loss, levers = str(site.recipe.head), site.recipe.loss, site.recipe.levers
    if "chunked_loss" in levers:
        line = site.mesh.line(TENSOR) if site.mesh and TENSOR in site.split.axes else None
        chunking = Chunking(
            replace(loss, shifted=False) if site.split.head else loss,  # a split loss hands over its targets
            site.compiler.by_arm(exponentiate) if "compiled_loss" in levers else exponentiate,
            vocabulary_of(site.module.get_submodule(head), line),
            labelled_only="labelled_only" in levers,
            padded="padded_head" in levers,
        )
        apply_chunked_loss(site.module, head, chunking)


def _chunk_size(tokens: int) -> int:
    return math.ceil(tokens / min(MOST_CHUNKS, math.ceil(tokens / LEAST_CHUNK_TOKENS)))


def _chunks(size: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def _labelled(rows: Tensor, targets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The labelled rows, filled up to whole chunks, so that no batch brings a shape to compile anew."""
    unlabelled = targets == IGNORED_LABEL
    count = len(targets) - (0 if isinstance(targets, FakeTensor) else int(unlabelled.sum()))
    more = (0, max(1, math.ceil(count / size)) * size - len(targets))  # below zero, padding cuts off
    order = unlabelled.to(torch.uint8).argsort(stable=True)
    return rows.index_select(0, F.pad(order, more)), F.pad(targets[order], more, value=IGNORED_LABEL)


class _HeadAndLoss(torch.autograd.Function):
    """The gradients are taken in forward, while a chunk's logits exist, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        size: int,
        padding: int,
        how: Chunking,
    ) -> Tensor:
        counted = (targets != IGNORED_LABEL).unsqueeze(-1)
        shares, targets = counted / counted.sum().clamp(min=1), targets.unsqueeze(-1) * counted
        of_hidden, of_weight, columns, scaling = torch.empty_like(hidden), None, len(weight), how.loss.scaling
        of_bias = torch.zeros(columns, device=weight.device) if ctx.needs_input_grad[2] else None
        if padding:  # the added logits are zero, and stay so as gradients
            weight = F.pad(weight, (0, 0, 0, padding))
        room, losses = hidden.new_empty(size, len(weight)), []
        for rows, wanted, share, of_rows in _chunks(size, hidden, targets, shares, of_hidden):
            grads = torch.mm(rows, weight.T, out=room[: len(rows)])
            logits = grads[:, :columns] if padding else grads
            if bias is not None:
                logits += bias
            # Each row becomes the gradient of its logits over `scale`, which is cheaper to apply elsewhere.
            of_tokens, sums = to_gradients(logits, wanted, how.kernel, how.vocabulary, scaling)
            losses.append((of_tokens * share).sum())
            scale = scaling.scale * share / sums
            if ctx.needs_input_grad[0]:
                torch.mul(grads @ weight, scale, out=of_rows)
            if ctx.needs_input_grad[1]:
                scaled = (rows * scale).to(rows.dtype)
                of_weight = grads.T @ scaled if of_weight is None else of_weight.addmm_(grads.T, scaled)
            if of_bias is not None:
                of_bias += (logits * scale).sum(0)
        of_weight = of_weight[:columns] if of_weight is not None and padding else of_weight
        ctx.gradients = [of_hidden if ctx.needs_input_grad[0] else None, of_weight, of_bias]
        ctx.ranks = how.vocabulary.line.size if how.vocabulary else 1
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # autograd takes a tensor over only if nothing else holds it
        if ctx.ranks > 1:  # each rank's logits have a part in the loss of every tensor rank
            of_loss = of_loss * ctx.ranks
        return *(None if each is None else each.mul_(of_loss) for each in gradients), None, None, None, None


@torch.compiler.disable  # traced, the chunks would be unrolled and might all be kept at once
def _head_and_loss(head: nn.Linear, hidden: Tensor, targets: Tensor, how: Chunking) -> dict[str, Tensor]:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    rows, weight = hidden.flatten(0, -2).to(dtype).contiguous(), head.weight.to(dtype)
    bias = None if head.bias is None else head.bias.to(dtype)
    targets, size = targets.flatten(), _chunk_size(len(rows))
    if not torch.is_grad_enabled():
        return _evaluate(weight, bias, _chunks(size, rows, targets), how)
    stock = len(rows) * len(weight)
    if how.labelled_only:
        rows, targets = _labelled(rows, targets, size)
    padding = -len(weight) % PADDED_COLUMNS if how.padded and len(weight) % ALIGNED_COLUMNS else 0
    # A step has the same FLOPs under either recipe, whatever logits this one leaves out or adds.
    if left_out := stock - len(rows) * (len(weight) + padding):
        products = 1 + rows.requires_grad + weight.requires_grad
        count_flops(rows.detach(), weight.detach(), 2 * left_out * weight.shape[1] * products)
    return {"loss": _HeadAndLoss.apply(rows, weight, bias, targets, size, padding, how)}


def _evaluate(
    weight: Tensor, bias: Tensor | None, chunks: list[tuple[Tensor, ...]], how: Chunking
) -> dict[str, Tensor]:
    losses, hits = [], []
    for rows, wanted in chunks:
        logits = how.loss.scaling(F.linear(rows, weight, bias))
        losses.append(summed_loss(logits, wanted, how.vocabulary))
        hits.append(hits_of(logits, wanted, how.vocabulary))
    return {"loss": torch.stack(losses).sum() / max(1, sum(map(len, hits))), "hits": torch.cat(hits)}


def apply_chunked_loss(module: nn.Module, head_path: str, how: Chunking) -> None:
    """The loss is taken inside the head's forward, which is where FSDP has its weight whole.

    A call without labels is the stock model's.
    """
    head: Any = module.get_submodule(head_path)
    whole_forward, stock_head = module.forward, head.forward
    passed: dict[str, Any] = {}

    def head_forward(hidden: Tensor) -> Tensor:
        if "targets" not in passed:
            return stock_head(hidden)
        passed["output"] = _head_and_loss(head, hidden, passed.pop("targets"), how)
        return passed["output"]["loss"]

    @wraps(whole_forward)
    def forward(*, labels: Tensor | None = None, **inputs: Any) -> Any:
        if labels is None:
            passed.pop("targets", None)  # of a pass that failed
            return whole_forward(**inputs)
        items = inputs.pop("num_items_in_batch", None)  # by which a Trainer has the sum divided
        targets = passed["targets"] = targets_of(labels, how.loss.shifted)
        output = whole_forward(**inputs)
        found = passed.pop("output")
        if items is not None:
            found["loss"] = found["loss"] * ((targets != IGNORED_LABEL).sum() / items)
        if how.loss.balancing:
            found["loss"] = found["loss"] + how.loss.balancing * output["aux_loss"]
        return found

    head.forward, module.forward = head_forward, forward
