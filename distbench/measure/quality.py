"""The loss and token accuracy of the first batch, with dropout off."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler
from distbench.data.batches import IGNORED_LABEL, Batch, Labelling
from distbench.data.labels import find_labelling
from distbench.models.blueprint import loss_of
from distbench.parallel.strategy import reshard
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import free_host_memory
from distbench.workload.prepare import Workload

MOST_LOGITS = 2**28  # at one time, where the timed step need not hold them all
_BYTES_A_LOGIT = 12  # its own, and those of the loss's two copies in fp32
_LABEL_STEPS = 4  # whose batches are searched for the value that marks an ignored label


@contextmanager
def _evaluating(model: nn.Module, workload: Workload, compiler: Compiler) -> Iterator[None]:
    training = model.training
    model.eval()
    try:
        with compiler.arm("eager"), torch.no_grad(), workload.precision.autocast(workload.device):
            yield
    finally:
        model.train(training)
    reshard(model)


def evaluate(
    model: nn.Module, workload: Workload, ranks: Ranks, compiler: Compiler
) -> tuple[float | None, float | None]:
    """(loss, token accuracy) over all ranks. Each is None if the model does not give it."""
    weighted_loss, weights, right, labelled = 0.0, 0, 0, 0
    with _evaluating(model, workload, compiler):
        for batch in workload.step_batches(0, ranks.rank):
            for piece, rows in _pieces(batch, workload, ranks):
                output = model(**piece)
                weight = int(workload.labelling.count(piece)) if workload.labelling else rows
                if weight and isinstance(output.get("loss"), Tensor) and output["loss"].numel() == 1:
                    weighted_loss, weights = weighted_loss + weight * output["loss"].item(), weights + weight
                hits = _hits(output, piece, workload.batches.kind)
                right, labelled = right + int(hits.sum()), labelled + len(hits)
                del output  # or two pieces' logits would exist at once
    by_rank = ranks.gather((weighted_loss, weights, right, labelled))
    weighted_loss, weights, right, labelled = map(sum, zip(*by_rank, strict=True))
    return weighted_loss / weights if weights else None, right / labelled if labelled else None


def _pieces(batch: Batch, workload: Workload, ranks: Ranks) -> Iterator[tuple[Batch, int]]:
    """Splits a batch by rows. Inference and generation take no loss, so it may need far more than they do."""
    config, vocabulary = workload.config, workload.batches.vocabulary
    if config.task == "train" or not vocabulary:
        yield batch, config.batch_size
        return
    rows = min(config.batch_size, max(1, MOST_LOGITS // (config.seq_len * vocabulary)))
    needed = rows * config.seq_len * vocabulary * _BYTES_A_LOGIT
    if ranks.device.type == "cpu" and needed > min(ranks.gather(free_host_memory())) // ranks.local_size:
        raise MemoryError  # or the kernel would kill the process
    for start in range(0, config.batch_size, rows):
        piece = {key: value[start : start + rows] for key, value in batch.items()}
        yield piece, len(piece["labels"])


def probe_labelling(
    model: nn.Module, workload: Workload, ranks: Ranks, compiler: Compiler
) -> Labelling | None:
    """Finds how the loss counts the labels of a user's batches."""
    batch = workload.step_batches(0, ranks.rank)[0]
    made = (each for step in range(_LABEL_STEPS) for each in workload.step_batches(step, ranks.rank))
    lowest = min(ranks.gather(min(int(each["labels"].min()) for each in made)))

    def loss_with(labels: Tensor) -> float:
        return loss_of(model(**batch | {"labels": labels})).item()

    with _evaluating(model, workload, compiler):
        found = find_labelling(loss_with, batch["labels"], lowest)
    return ranks.gather(found)[0]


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
