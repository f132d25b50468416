"""The cross-entropy of a model whose ranks each have a part of the vocabulary, or a stretch of the rows."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.router_logits import collects_router_logits
from distbench.config.schema import Config
from distbench.data.batches import IGNORED_LABEL
from distbench.data.labels import targets_of
from distbench.parallel.collectives import all_sum, gather, own_piece
from distbench.parallel.mesh import CONTEXT, TENSOR, Line, Mesh
from distbench.parallel.split import SPLITS_LOSS, Split
from distbench.parallel.vocabulary import Vocabulary, hits_of, summed_loss, vocabulary_of
from distbench.recipe.ends import balancing_weight
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply) if config.parallel.ranks_a_batch > 1 else None


def _apply(site: Site) -> None:
    assert site.mesh
    split_loss(site.module, site.split, site.mesh, chunked="chunked_loss" in site.recipe.levers)


def split_loss(
    module: nn.Module, split: Split, mesh: Mesh, connected: bool = True, chunked: bool = False
) -> None:
    """Every rank of a batch returns the loss of the whole batch."""
    tensor, stretch = (
        mesh.line(axis, connected) if axis in split.axes else None for axis in (TENSOR, CONTEXT)
    )
    if collects_router_logits(module) and (split.sequence or stretch):
        _gather_router_logits(module, tensor, stretch)
    if split.head is None:
        return
    vocabulary, whole_forward = vocabulary_of(module.get_submodule(split.head), tensor), module.forward
    vars(module)[SPLITS_LOSS] = vocabulary is not None

    @wraps(whole_forward)
    def forward(*, labels: Tensor | None = None, **inputs: Any) -> Any:
        if labels is None:
            return whole_forward(**inputs)
        targets, share = own_targets(labels, split.shifted_labels, stretch)
        if chunked:
            found = whole_forward(labels=targets, **inputs)
        else:
            output = whole_forward(**inputs)
            found = _cross_entropy(output["logits"], targets, vocabulary)
        if stretch:
            found["loss"] = all_sum(found["loss"] * share, stretch)
        if not chunked and (balancing := output.get("aux_loss")) is not None:
            found["loss"] = found["loss"] + balancing_weight(module) * balancing
        return found

    module.forward = forward


def own_targets(labels: Tensor, shifted: bool, stretch: Line | None) -> tuple[Tensor, Tensor | float]:
    """This rank's targets, and their share of those that count. A stretch's last one begins the next."""
    targets = targets_of(labels, shifted)
    if stretch is None:
        return targets, 1.0
    own = own_piece(targets, stretch, 1)
    return own, (own != IGNORED_LABEL).sum() / (targets != IGNORED_LABEL).sum()


def _cross_entropy(logits: Tensor, targets: Tensor, vocabulary: Vocabulary | None) -> dict[str, Tensor]:
    """The mean over this rank's targets, or 0 if none counts. Without gradients, also which it guessed."""
    loss = summed_loss(logits, targets, vocabulary) / (targets != IGNORED_LABEL).sum().clamp(min=1)
    if torch.is_grad_enabled():
        return {"loss": loss, "logits": logits}
    return {"loss": loss, "hits": hits_of(logits, targets, vocabulary)}


def _gather_router_logits(module: nn.Module, tensor: Line | None, stretch: Line | None) -> None:
    """A router's auxiliary loss is no sum over tokens, so every rank takes it of all of them."""

    def with_all_tokens(_: nn.Module, _inputs: Any, output: Any) -> None:
        rows, length = output[0].shape[:2]

        def whole(logits: Tensor) -> Tensor:
            by_row = logits.reshape(rows, -1, logits.shape[-1])
            if tensor and by_row.shape[1] < length:
                by_row = gather(by_row, tensor, 1)
            by_row = gather(by_row, stretch, 1) if stretch else by_row
            return by_row.flatten(0, 1) if logits.dim() == 2 else by_row

        if output.get("router_logits"):
            output["router_logits"] = tuple([whole(each) for each in output["router_logits"]])

    getattr(module, "base_model", module).register_forward_hook(with_all_tokens)
