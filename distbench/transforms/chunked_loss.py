"""The output head and its cross-entropy, a chunk of tokens at a time, so that all logits never exist."""

import math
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
from distbench.transforms.transform import Site, Transform

LEAST_CHUNK_TOKENS = 256  # each chunk streams the whole weight three times
MOST_CHUNKS = 8  # each one rounds a half-precision gradient once more


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply) if config.recipe == "tuned" else None


def _apply(site: Site) -> None:
    recipe = site.recipe
    if "chunked_loss" in recipe.levers:
        kernel = site.compiler.by_arm(exponentiate) if "compiled_loss" in recipe.levers else exponentiate
        line = site.mesh.line(TENSOR) if site.mesh and TENSOR in site.split.axes else None
        vocabulary = vocabulary_of(site.module.get_submodule(str(recipe.head)), line)
        shifts = recipe.shifted_labels and not site.split.head  # a split loss hands over its targets
        apply_chunked_loss(site.module, str(recipe.head), shifts, kernel, vocabulary)


def _chunks(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    count = min(MOST_CHUNKS, math.ceil(len(tensors[0]) / LEAST_CHUNK_TOKENS))
    return list(zip(*(tensor.chunk(count) for tensor in tensors), strict=True))


class _HeadAndLoss(torch.autograd.Function):
    """The gradients are taken in forward, while a chunk's logits exist, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        kernel: Kernel,
        vocabulary: Vocabulary | None,
    ) -> Tensor:
        counted = (targets != IGNORED_LABEL).unsqueeze(-1)
        shares, targets = counted / counted.sum().clamp(min=1), targets.unsqueeze(-1) * counted
        of_hidden, of_weight = torch.empty_like(hidden), None
        of_bias = torch.zeros(len(weight), device=weight.device) if ctx.needs_input_grad[2] else None
        chunks, losses = _chunks(hidden, targets, shares, of_hidden), []
        room = hidden.new_empty(len(chunks[0][0]), len(weight))
        for rows, wanted, share, of_rows in chunks:
            grads = torch.mm(rows, weight.T, out=room[: len(rows)])
            if bias is not None:
                grads += bias
            # Each row becomes the gradient of its logits over `scale`, which is cheaper to apply elsewhere.
            of_tokens, sums = to_gradients(grads, wanted, kernel, vocabulary)
            losses.append((of_tokens * share).sum())
            scale = share / sums
            if ctx.needs_input_grad[0]:
                torch.mul(grads @ weight, scale, out=of_rows)
            if ctx.needs_input_grad[1]:
                scaled = (rows * scale).to(rows.dtype)
                of_weight = grads.T @ scaled if of_weight is None else of_weight.addmm_(grads.T, scaled)
            if of_bias is not None:
                of_bias += (grads * scale).sum(0)
        ctx.gradients = [of_hidden if ctx.needs_input_grad[0] else None, of_weight, of_bias]
        ctx.ranks = vocabulary.line.size if vocabulary else 1
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # autograd takes a tensor over only if nothing else holds it
        if ctx.ranks > 1:  # each rank's logits have a part in the loss of every tensor rank
            of_loss = of_loss * ctx.ranks
        return *(None if each is None else each.mul_(of_loss) for each in gradients), None, None, None


@torch.compiler.disable  # traced, the chunks would be unrolled and might all be kept at once
def _head_and_loss(
    head: nn.Linear, hidden: Tensor, targets: Tensor, kernel: Kernel, vocabulary: Vocabulary | None
) -> dict[str, Tensor]:
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    rows, weight = hidden.flatten(0, -2).to(dtype).contiguous(), head.weight.to(dtype)
    bias = None if head.bias is None else head.bias.to(dtype)
    if torch.is_grad_enabled():
        return {"loss": _HeadAndLoss.apply(rows, weight, bias, targets.flatten(), kernel, vocabulary)}
    losses, hits = [], []
    for part, wanted in _chunks(rows, targets.flatten()):
        logits = F.linear(part, weight, bias)
        losses.append(summed_loss(logits, wanted, vocabulary))
        hits.append(hits_of(logits, wanted, vocabulary))
    return {"loss": torch.stack(losses).sum() / max(1, sum(map(len, hits))), "hits": torch.cat(hits)}


def apply_chunked_loss(
    module: nn.Module, head_path: str, shifted: bool, kernel: Kernel, vocabulary: Vocabulary | None = None
) -> None:
    """The loss is taken inside the head's forward, which is where FSDP has its weight whole."""
    head: Any = module.get_submodule(head_path)
    whole_forward = module.forward
    passed: dict[str, Any] = {}

    def head_forward(hidden: Tensor) -> Tensor:
        passed["output"] = _head_and_loss(head, hidden, passed.pop("targets"), kernel, vocabulary)
        return passed["output"]["loss"]

    @wraps(whole_forward)
    def forward(*, labels: Tensor, **inputs: Any) -> dict[str, Tensor]:
        passed["targets"] = targets_of(labels, shifted)
        whole_forward(**inputs)
        return passed.pop("output")

    head.forward, module.forward = head_forward, forward
