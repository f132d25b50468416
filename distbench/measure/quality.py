"""The loss and token accuracy of the first batch, with dropout off."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from distbench.measure.steps import Stepper
from distbench.models.batches import IGNORED_LABEL, Batch
from distbench.runtime.parallel import reshard


def evaluate(stepper: Stepper) -> tuple[float | None, float | None]:
    """(loss, token accuracy) over all ranks. Each is None if the model does not give it."""
    workload, model = stepper.workload, stepper.task.model
    losses, right, labelled = [], 0, 0
    training = model.training
    model.eval()
    with stepper.compiler.arm("eager"), torch.no_grad(), workload.precision.autocast(workload.device):
        for batch in workload.step_batches(0, stepper.ranks.rank):
            output = model(**batch)
            if isinstance(output.get("loss"), Tensor) and output["loss"].numel() == 1:
                losses.append(output["loss"].item())
            hits = _hits(output, batch, workload.batches.kind)
            right, labelled = right + int(hits.sum()), labelled + len(hits)
    model.train(training)
    reshard(model)
    all_losses, all_right, all_labelled = zip(*stepper.ranks.gather((losses, right, labelled)), strict=True)
    loss = fmean(value for values in all_losses for value in values) if losses else None
    return loss, sum(all_right) / sum(all_labelled) if sum(all_labelled) else None


def _hits(output: Mapping[str, Any], batch: Batch, kind: str | None) -> Tensor:
    labels, logits = batch.get("labels"), output.get("logits")
    if kind and "hits" in output:  # the chunked loss keeps no logits
        return output["hits"]
    # Without a kind, nothing says whether the labels are shifted.
    if kind is None or logits is None or labels is None or logits.shape[:-1] != labels.shape:
        return torch.zeros(0, dtype=torch.bool)
    guesses = logits.argmax(-1)
    if kind == "causal_lm":
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    return (guesses == labels)[labels != IGNORED_LABEL]
