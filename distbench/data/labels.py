"""Makes every labelled token weigh the same, however the rows fall to ranks and micro-steps."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distbench.data.batches import IGNORED_LABEL, Batch, Labelling


@dataclass(frozen=True)
class CrossEntropy:
    reduction: str
    ignored: int
    targets: int  # that are not ignored


class CrossEntropies(TorchFunctionMode):
    """Records the cross-entropies over class indices that a forward pass takes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[CrossEntropy] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(func).bind(*args, **(kwargs or {}))
            call.apply_defaults()
            target, ignored = call.arguments["target"], call.arguments["ignore_index"]
            if not target.is_floating_point():
                self.calls.append(
                    CrossEntropy(call.arguments["reduction"], ignored, int((target != ignored).sum()))
                )
        return func(*args, **(kwargs or {}))


def targets_of(labels: Tensor, shifted: bool) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL) if shifted else labels


def has_labels(batch: Batch) -> bool:
    labels = batch.get("labels")
    return isinstance(labels, Tensor) and labels.dim() > 0 and labels.dtype in (torch.long, torch.int)


def find_labelling(loss_with: Callable[[Tensor], float], labels: Tensor, lowest: int) -> Labelling | None:
    """Learns from a few losses which labels a user's model averages over. None if it does not average.

    `lowest` is the lowest label on any rank. All ranks take the same passes, since a pass gathers weights.
    """
    with CrossEntropies() as seen:
        loss_with(labels)
    takes_ignored = {call.ignored for call in seen.calls}
    ignored = lowest if lowest < 0 else min(takes_ignored, default=None)
    if ignored is None:
        return Labelling()  # a loss of its own making may fail on a label that it has never been given
    labelling = Labelling(ignored=ignored)
    full = labels.where(labelling.counts(labels), labelling.stand_in)
    place = torch.arange(labels.shape[-1], device=labels.device)
    early = 2 * place < len(place)
    of_none, of_first, of_early, of_late, of_all = (
        loss_with(full.where(kept, ignored)) for kept in (place < 0, place == 0, early, ~early, place >= 0)
    )
    # A sum is that of its halves, and a mean lies between them.
    halves = of_early - of_none, of_late - of_none
    if all(halves) and math.isclose(sum(halves), of_all - of_none, rel_tol=0.1):
        return None
    # A loss that predicts the next token never reads the first label.
    shifted = of_first == of_none or (math.isnan(of_first) and math.isnan(of_none))
    return Labelling(shifted and labels.dim() > 1, ignored)


def weigh(batches: list[Batch], labelling: Labelling, world_size: int) -> tuple[list[Batch], Tensor]:
    """Returns the batches to run, and the factor of each one's loss. It never waits for the device.

    The factors of a rank add up to 1 on average, since FSDP and DDP take the mean over ranks. Ranks that
    share a batch count it as often in the total as in `world_size`.
    """
    counts = torch.stack([labelling.count(batch) for batch in batches])
    total = counts.sum()
    if world_size > 1:
        dist.all_reduce(total)
    # A batch without labels would give 0/0. It must still run, since its peers' collectives wait for it.
    runnable = [
        batch | {"labels": batch["labels"].where(count > 0, labelling.stand_in)}
        for batch, count in zip(batches, counts, strict=True)
    ]
    return runnable, counts * world_size / total
