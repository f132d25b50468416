"""Finds a model's embedding and head, and whether its loss is the plain cross-entropy of that head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.data.batches import Batch
from distbench.data.labels import targets_of
from distbench.errors import first_line
from distbench.models.blueprint import loss_of
from distbench.runtime.fake import fake_mode

_ROUNDING = 1e-5
_PROBE_SPREAD = 10  # wide enough for a soft cap on the logits to show


class NoPlainHead(Exception):
    """The message says why the loss is not known to be the plain cross-entropy of a linear head."""


def find_end(module: nn.Module, getter: str, kind: type[nn.Module], exactly: bool = True) -> str | None:
    """The path of what transformers' `get_input_embeddings` or `get_output_embeddings` returns."""
    try:
        end = getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None
    # A subclass may do more in its forward, and a module with two parents may be called twice.
    paths = [path for path, part in module.named_modules(remove_duplicate=False) if part is end]
    suits = type(end) is kind if exactly else isinstance(end, kind)
    return paths[0] if suits and len(paths) == 1 else None


def find_label_shift(spare: nn.Module, head_path: str, batch: Batch, as_returned: bool = False) -> bool:
    """Whether the loss shifts the labels. Raises NoPlainHead if it is more than the head's cross-entropy.

    The model runs without weights, and its head gives out made-up logits, whose loss is known. With
    `as_returned`, the model may first cap or scale each logit.
    """
    mode = fake_mode()
    for name, parameter in list(spare.named_parameters(remove_duplicate=False)):
        with mode:
            stand_in = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype))
        path, _, attribute = name.rpartition(".")
        setattr(spare.get_submodule(path), attribute, stand_in)
    head: Any = spare.get_submodule(head_path)
    given: list[Tensor] = []

    def made_up(hidden: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        given.append(_PROBE_SPREAD * torch.randn(*hidden.shape[:-1], head.out_features, generator=generator))
        return given[-1].clone()

    head.forward = made_up
    try:
        with torch.enable_grad():
            output = spare(**batch)
        loss = None if loss_of(output).requires_grad else loss_of(output).item()
    except Exception as error:  # any model's code may need real values; it then keeps its own loss
        raise NoPlainHead(
            f"that could not be checked: run without weights, the model raised {type(error).__name__}: "
            f"{first_line(error)}"
        ) from error
    if loss is None:
        raise NoPlainHead("other weights have a part in this loss, as a router's auxiliary loss gives them")
    if len(given) != 1:
        raise NoPlainHead(f"this model calls its head {len(given)} times in a forward pass")
    [logits], labels = given, batch.get("labels")
    if labels is None or logits.dim() != 3 or logits.shape[:-1] != labels.shape:
        raise NoPlainHead("this head does not give one row of logits for each label")
    if as_returned:
        logits = _checked_as_returned(logits, output.get("logits"))
    for shifted in (True, False):
        plain = F.cross_entropy(logits.flatten(0, 1), targets_of(labels, shifted).flatten())
        if abs(loss - plain.item()) <= 1e-6 * loss:
            return shifted
    raise NoPlainHead("this loss has another value, as when the logits are capped or scaled")


def _checked_as_returned(given: Tensor, returned: Tensor | None) -> Tensor:
    """A function of each logit by itself keeps their order, and so cannot depend on the column."""
    if returned is None or returned.shape != given.shape:
        raise NoPlainHead("this model does not return the logits of its head")
    if (returned.flatten()[given.flatten().argsort()].diff() < -_ROUNDING * returned.abs().max()).any():
        raise NoPlainHead("this model treats some of its logits otherwise than the rest")
    return returned.float()
