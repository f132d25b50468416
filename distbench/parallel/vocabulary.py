"""The cross-entropy of logits, of whose columns each tensor rank may have only some: loss parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.data.batches import IGNORED_LABEL
from distbench.models.cuts import own_cuts
from distbench.parallel.collectives import gather, reduced
from distbench.parallel.mesh import Line

Kernel = Callable[..., tuple[Tensor, Tensor]]  # `exponentiate`, compiled or not


@dataclass(frozen=True)
class Scaling:
    """What a model does to each logit before its loss: cap * tanh(scale * logit / cap), or only scale it."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, scaled: Tensor) -> Tensor | float:
        """At the logits that gave `scaled`. The constant factor `scale` is left to the caller."""
        return (scaled / self.cap).square_().neg_().add_(1) if self.cap else 1.0


UNSCALED = Scaling()


@dataclass(frozen=True)
class Vocabulary:
    line: Line
    start: int  # of this rank's tokens
    length: int

    def to_gradients(
        self, logits: Tensor, targets: Tensor, kernel: Kernel, scaling: Scaling = UNSCALED
    ) -> tuple[Tensor, Tensor]:
        """As the function below. Three numbers a token travel, and never the logits."""
        here = (targets >= self.start) & (targets < self.start + self.length)
        columns = (targets - self.start) * here
        own = scaling(logits.gather(-1, columns).float())
        largest = reduced(scaling(logits.amax(-1, keepdim=True).float()), self.line, dist.ReduceOp.MAX)
        sums, chosen = reduced(torch.stack([kernel(logits, scaling, largest)[1], own * here]), self.line)
        of_own = ((own - largest).exp() - sums * here) * scaling.slope(own)
        logits.scatter_(-1, columns, of_own.to(logits.dtype))
        return sums.log() + largest - chosen, sums

    def argmax(self, logits: Tensor) -> Tensor:
        best, columns = logits.max(-1, keepdim=True)
        winner = gather(best, self.line, -1).argmax(-1, keepdim=True)
        return gather(columns + self.start, self.line, -1).gather(-1, winner).squeeze(-1)


def exponentiate(logits: Tensor, scaling: Scaling, largest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Overwrites logits with exp(logit - the row's largest). Returns the largest, and each row's sum.

    All three are of the scaled logits. What it leaves behind is also multiplied by the slope of their cap.
    """
    wide = scaling(logits.float())
    slope = scaling.slope(wide)
    largest = wide.amax(-1, keepdim=True) if largest is None else largest
    sums = wide.sub_(largest).exp_().sum(-1, keepdim=True)
    logits.copy_(wide.mul_(slope) if scaling.cap else wide)
    return largest, sums


def to_gradients(
    logits: Tensor, targets: Tensor, kernel: Kernel, vocabulary: Vocabulary | None, scaling: Scaling
) -> tuple[Tensor, Tensor]:
    """Overwrites logits with their gradient times sum / scale. Returns each row's loss, and its sum."""
    if vocabulary:
        return vocabulary.to_gradients(logits, targets, kernel, scaling)
    chosen = scaling(logits.gather(-1, targets).float())
    largest, sums = kernel(logits, scaling)
    logits.scatter_(-1, targets, (((chosen - largest).exp() - sums) * scaling.slope(chosen)).to(logits.dtype))
    return sums.log() + largest - chosen, sums


class _CrossEntropy(torch.autograd.Function):
    """Of each token. It keeps one copy of this rank's logits in fp32, as the plain loss does."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, vocabulary: Vocabulary) -> Tensor:
        gradients = logits.to(torch.float32, copy=True)
        losses, sums = vocabulary.to_gradients(gradients, targets.unsqueeze(-1), exponentiate)
        ctx.save_for_backward(gradients, vocabulary.line.size / sums)  # they bear on every rank's loss
        return losses.squeeze(-1)

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor, None, None]:
        gradients, scale = ctx.saved_tensors
        return gradients * (scale * of_losses.unsqueeze(-1)), None, None


def summed_loss(logits: Tensor, targets: Tensor, vocabulary: Vocabulary | None) -> Tensor:
    if vocabulary is None:
        return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="sum")
    return (_CrossEntropy.apply(logits, targets, vocabulary) * (targets != IGNORED_LABEL)).sum()


def hits_of(logits: Tensor, targets: Tensor, vocabulary: Vocabulary | None) -> Tensor:
    """For each target that counts, whether it is the likeliest token."""
    guesses = vocabulary.argmax(logits) if vocabulary else logits.argmax(-1)
    return (guesses == targets)[targets != IGNORED_LABEL]


def vocabulary_of(head: nn.Module, line: Line | None) -> Vocabulary | None:
    """None if the head is whole."""
    cuts = own_cuts(getattr(head, "base_layer", head)).get("weight")
    return Vocabulary(line, *cuts[0].spans()[0]) if cuts and line else None
