"""Finds a model's embedding and head, and whether its loss is the plain cross-entropy of that head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.models.batches import Batch
from distbench.models.blueprint import loss_of
from distbench.runtime.fake import fake_mode
from distbench.tuning.chunked_loss import targets_of

_PROBE_SPREAD = 10  # wide enough for a soft cap on the logits to show


def find_end(module: nn.Module, getter: str, kind: type[nn.Module]) -> str | None:
    """The path of what transformers' `get_input_embeddings` or `get_output_embeddings` returns."""
    try:
        end = getattr(module, getter)()
    except (AttributeError, NotImplementedError):
        return None
    # A subclass may do more in its forward, and a module with two parents may be called twice.
    paths = [path for path, part in module.named_modules(remove_duplicate=False) if part is end]
    return paths[0] if type(end) is kind and len(paths) == 1 else None


def find_label_shift(spare: nn.Module, head_path: str, batch: Batch) -> bool | None:
    """Whether the loss shifts the labels, or None if it is more than a cross-entropy of the head's output.

    The model runs without weights, and its head gives out made-up logits, whose loss is known.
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
            output = loss_of(spare(**batch))
        if output.requires_grad:  # weights have another part in it, as in a router's auxiliary loss
            return None
        loss, [logits] = output.item(), given
        for shifted in (True, False):
            plain = F.cross_entropy(logits.flatten(0, 1), targets_of(batch["labels"], shifted).flatten())
            if abs(loss - plain.item()) <= 1e-6 * loss:
                return shifted
    except Exception:  # any model's code may need real values; it then keeps its own loss
        return None
    return None
