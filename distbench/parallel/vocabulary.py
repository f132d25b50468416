"""Loss parallelism: what is asked of a token's logits, when each tensor rank has some of their columns."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.data.batches import IGNORED_LABEL
from distbench.models.cuts import own_cuts
from distbench.parallel.collectives import gather
from distbench.parallel.mesh import Line


@dataclass(frozen=True)
class Vocabulary:
    line: Line
    start: int  # of this rank's tokens
    length: int

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column, or 0 if this rank does not have it, and whether it has."""
        here = (targets >= self.start) & (targets < self.start + self.length)
        return (targets - self.start) * here, here

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Of each token. Two numbers a token travel, and never the logits."""
        columns, here = self.locate(targets.unsqueeze(-1))
        # By way of log_softmax, which holds no more copies of the logits than the plain loss does.
        of_own = logits.float().log_softmax(-1).gather(-1, columns)
        chosen = logits.gather(-1, columns).float()
        by_rank = gather(torch.stack([chosen - of_own, chosen * here]), self.line, -1)
        return by_rank[0].logsumexp(-1) - by_rank[1].sum(-1)

    def argmax(self, logits: Tensor) -> Tensor:
        best, columns = logits.max(-1, keepdim=True)
        winner = gather(best, self.line, -1).argmax(-1, keepdim=True)
        return gather(columns + self.start, self.line, -1).gather(-1, winner).squeeze(-1)


def summed_loss(logits: Tensor, targets: Tensor, vocabulary: Vocabulary | None) -> Tensor:
    if vocabulary is None:
        return F.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="sum")
    return (vocabulary.cross_entropy(logits, targets) * (targets != IGNORED_LABEL)).sum()


def hits_of(logits: Tensor, targets: Tensor, vocabulary: Vocabulary | None) -> Tensor:
    """For each target that counts, whether it is the likeliest token."""
    guesses = vocabulary.argmax(logits) if vocabulary else logits.argmax(-1)
    return (guesses == targets)[targets != IGNORED_LABEL]


def vocabulary_of(head: nn.Module, line: Line | None) -> Vocabulary | None:
    """None if the head is whole."""
    cuts = own_cuts(getattr(head, "base_layer", head)).get("weight")
    return Vocabulary(line, *cuts[0].spans()[0]) if cuts and line else None
