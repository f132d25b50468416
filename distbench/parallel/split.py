"""How a model is to be cut along the axes of its mesh, and how a live one is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from distbench.models.cuts import cuts_of
from distbench.parallel import context
from distbench.parallel.mesh import CONTEXT, EXPERT, TENSOR

SPLITS_LOSS = "_distbench_splits_loss"  # marks a model whose loss is taken on a part of the vocabulary


@dataclass(frozen=True)
class Split:
    axes: tuple[str, ...] = ()  # along which it is cut. Along another of the mesh, all ranks do the same
    tensor_plan: Mapping[str, str] = field(default_factory=dict)
    sequence: bool = False
    head: str | None = None  # its path, if distbench takes the loss from each rank's part of the logits
    shifted_labels: bool = False
    length_multiple: int = 1  # of any length that the model is given
    notes: tuple[str, ...] = ()


def live_degrees(model: nn.Module) -> dict[str, int]:
    """Those above 1, read from the model's parameters and attention."""
    pieces = {cut.axis: cut.pieces for cuts in cuts_of(model).values() for cut in cuts}
    found = {CONTEXT: context.degree_of(model), TENSOR: pieces.get(TENSOR, 1), EXPERT: pieces.get(EXPERT, 1)}
    return {axis: degree for axis, degree in found.items() if degree > 1}
