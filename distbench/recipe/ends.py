"""Finds a model's embedding and head, and how its loss follows from that head's logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.data.batches import Batch
from distbench.data.labels import targets_of
from distbench.errors import first_line
from distbench.models.blueprint import loss_of
from distbench.parallel.vocabulary import UNSCALED, Scaling
from distbench.runtime.fake import fake_mode

_ROUNDING = 1e-5
_PROBE_SPREAD = 10  # wide enough for a soft cap on the logits to show
_SMALL, _LARGE = 2.0**-12, 2.0**30  # logits that a cap leaves as they are, and that it turns into the cap


class NoPlainHead(Exception):
    """The message says why the loss is not known to be the plain cross-entropy of a linear head."""


@dataclass(frozen=True)
class HeadLoss:
    """The cross-entropy of the scaled logits, plus `balancing` times the routers' auxiliary loss."""

    shifted: bool = False  # the labels
    scaling: Scaling = UNSCALED
    balancing: float = 0.0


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


def balancing_weight(module: Any) -> float:
    """What transformers multiplies a router's auxiliary loss by. Raises NoPlainHead if it does not say."""
    try:
        owner = module if hasattr(module, "router_aux_loss_coef") else module.config.get_text_config()
        return owner.router_aux_loss_coef
    except AttributeError:
        raise NoPlainHead("this model does not say what its router's auxiliary loss weighs") from None


def find_loss(spare: nn.Module, head_path: str, batch: Batch) -> HeadLoss:
    """Raises NoPlainHead if the loss is none that a HeadLoss describes.

    The model runs without weights. Its head and its routers give out made-up logits, whose loss is known.
    """
    _take_weights(spare)
    getattr(spare, "base_model", spare).register_forward_hook(_make_up_router_logits)
    logits, output = _run(spare, head_path, batch, _made_up)
    loss, weight = _loss(output, logits, batch), 0.0
    if output.get("aux_loss") is None and (shifted := _shift(loss, logits, batch)) is not None:
        return HeadLoss(shifted)
    # As the chunked loss calls the model, which must then still give all that the loss is made of.
    unlabelled = {key: value for key, value in batch.items() if key != "labels"}
    extremes, output = _run(spare, head_path, unlabelled, _with_extremes)
    scaling = _scaling(extremes, output.get("logits"))
    if isinstance(balancing := output.get("aux_loss"), Tensor) and not balancing.requires_grad:
        weight = balancing_weight(spare)
        loss -= weight * balancing.item()
    if (shifted := _shift(loss, scaling(logits), batch)) is None:
        raise NoPlainHead("this loss has another value than the cross-entropy of the model's logits")
    return HeadLoss(shifted, scaling, weight)


def find_label_shift(spare: nn.Module, head_path: str, batch: Batch) -> bool:
    """Whether the loss shifts the labels. It must be the cross-entropy of the logits that are returned."""
    _take_weights(spare)
    given, output = _run(spare, head_path, batch, _made_up)
    loss, returned = _loss(output, given, batch), _returned(given, output.get("logits"))
    # A function of each logit by itself keeps their order, and so cannot depend on the column.
    if (returned.flatten()[given.flatten().argsort()].diff() < -_ROUNDING * returned.abs().max()).any():
        raise NoPlainHead("this model treats some of its logits otherwise than the rest")
    if (shifted := _shift(loss, returned, batch)) is None:
        raise NoPlainHead("this loss has another value than the cross-entropy of the model's logits")
    return shifted


def _take_weights(spare: nn.Module) -> None:
    mode = fake_mode()
    for name, parameter in list(spare.named_parameters(remove_duplicate=False)):
        with mode:
            stand_in = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype))
        path, _, attribute = name.rpartition(".")
        setattr(spare.get_submodule(path), attribute, stand_in)


def _made_up(*shape: int) -> Tensor:
    return _PROBE_SPREAD * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def _with_extremes(*shape: int) -> Tensor:
    logits = _made_up(*shape)
    logits.view(-1)[:2] = torch.tensor([_SMALL, _LARGE])
    return logits


def _make_up_router_logits(_: nn.Module, _inputs: Any, output: Any) -> None:
    if isinstance(output, dict) and output.get("router_logits"):
        output["router_logits"] = tuple(_made_up(*each.shape) for each in output["router_logits"])


def _run(spare: nn.Module, head_path: str, batch: Batch, make: Callable[..., Tensor]) -> tuple[Tensor, Any]:
    """Returns the logits that the head was made to give, and the model's output."""
    head: Any = spare.get_submodule(head_path)
    given: list[Tensor] = []

    def made_up(hidden: Tensor) -> Tensor:
        given.append(make(*hidden.shape[:-1], head.out_features))
        return given[-1].clone()

    head.forward = made_up
    try:
        with torch.enable_grad():
            output = spare(**batch)
        output = dict(output) | ({"loss": loss_of(output)} if "labels" in batch else {})
    except Exception as error:  # any model's code may need real values; it then keeps its own loss
        raise NoPlainHead(
            f"that could not be checked: run without weights, the model raised {type(error).__name__}: "
            f"{first_line(error)}"
        ) from error
    if len(given) != 1:
        raise NoPlainHead(f"this model calls its head {len(given)} times in a forward pass")
    return given[0], output


def _loss(output: Any, logits: Tensor, batch: Batch) -> float:
    if "labels" not in batch or logits.dim() != 3 or logits.shape[:-1] != batch["labels"].shape:
        raise NoPlainHead("this head does not give one row of logits for each label")
    if output["loss"].requires_grad:
        raise NoPlainHead("other weights than the head's have a part in this loss")
    return output["loss"].item()


def _shift(loss: float, logits: Tensor, batch: Batch) -> bool | None:
    """Whether the loss is the cross-entropy with shifted labels or without. None if it is neither."""
    for shifted in (True, False):
        plain = F.cross_entropy(logits.flatten(0, 1), targets_of(batch["labels"], shifted).flatten())
        if abs(loss - plain.item()) <= 1e-6 * loss:
            return shifted
    return None


def _returned(given: Tensor, returned: Tensor | None) -> Tensor:
    if returned is None or returned.shape != given.shape or returned.requires_grad:
        raise NoPlainHead("this model does not return the logits of its head")
    return returned.float()


def _scaling(given: Tensor, returned: Tensor | None) -> Scaling:
    """Reads the scale and the cap from the two extreme logits, and holds all others against them."""
    returned = _returned(given, returned)
    small, large = returned.flatten()[:2].tolist()
    scale = 1.0 if math.isclose(small, _SMALL, rel_tol=1e-6) else small / _SMALL
    scaling = Scaling(scale, None if math.isclose(large, scale * _LARGE, rel_tol=_ROUNDING) else large)
    if not (scale > 0 and torch.allclose(scaling(given), returned, rtol=_ROUNDING, atol=0)):
        raise NoPlainHead("this model does more to its logits than scale and cap them")
    return scaling
