"""The loss and token accuracy of the first batch, with dropout off. A failure here costs no measurement."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler
from distbench.data.batches import IGNORED_LABEL, Batch, Labelling
from distbench.data.examples import take_rows
from distbench.data.labels import find_labelling, has_labels
from distbench.errors import BadInput, ModelFault, is_out_of_memory
from distbench.measure.steps import Harness
from distbench.models.blueprint import loss_of
from distbench.results.record import Quality
from distbench.runtime.attempts import Setback, Stranded, attempt
from distbench.runtime.resources import free_host_memory, release_memory
from distbench.workload.assemble import build_model
from distbench.workload.tasks import task_type
from distbench.workload.workload import Workload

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
    workload.strategy.reshard(model)


def evaluate(model: nn.Module, workload: Workload, compiler: Compiler) -> tuple[float | None, float | None]:
    """Returns (loss, token accuracy) over all ranks. Each is None if the model does not give it."""
    weighted_loss, weights, right, labelled = 0.0, 0, 0, 0
    with _evaluating(model, workload, compiler):
        for batch in workload.step_batches(0):
            for piece, rows in _pieces(batch, workload):
                output = model(**piece)
                weight = int(workload.labelling.count(piece)) if workload.labelling else rows
                if weight and isinstance(output.get("loss"), Tensor) and output["loss"].numel() == 1:
                    weighted_loss, weights = weighted_loss + weight * output["loss"].item(), weights + weight
                hits = _hits(output, piece, workload.batches.kind)
                right, labelled = right + int(hits.sum()), labelled + len(hits)
                del output  # or two pieces' logits would exist at once
    by_rank = workload.ranks.gather((weighted_loss, weights, right, labelled))
    weighted_loss, weights, right, labelled = map(sum, zip(*by_rank, strict=True))
    return weighted_loss / weights if weights else None, right / labelled if labelled else None


def _pieces(batch: Batch, workload: Workload) -> Iterator[tuple[Batch, int]]:
    """Splits a batch by rows. Inference and generation take no loss, so it may need far more than they do."""
    config, ranks, vocabulary = workload.config, workload.ranks, workload.batches.vocabulary
    if config.trains or not vocabulary:
        yield batch, config.rows
        return
    rows = min(config.rows, max(1, MOST_LOGITS // (config.seq_len * vocabulary)))
    needed = rows * config.seq_len * vocabulary * _BYTES_A_LOGIT
    if ranks.device.type == "cpu" and needed > min(ranks.gather(free_host_memory())) // ranks.local_size:
        raise MemoryError  # or the kernel would kill the process
    for start in range(0, config.rows, rows):
        piece = take_rows(batch, start, start + rows)
        yield piece, len(piece["labels"])


def probe_labelling(model: nn.Module, workload: Workload, compiler: Compiler) -> Labelling | None:
    """Finds how the loss counts the labels of a user's batches."""
    ranks, batch = workload.ranks, workload.step_batches(0)[0]
    made = (each for step in range(_LABEL_STEPS) for each in workload.step_batches(step))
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
    if kind in ("causal_lm", "image_text_to_text") and "decoder_input_ids" not in batch:
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    return (guesses == labels)[labels != IGNORED_LABEL]


def open_model(workload: Workload, harness: Harness) -> tuple[nn.Module, Workload, Quality, list[str]]:
    """Builds the model, learns how it counts its labels, and takes its loss before training.

    Returns it with the workload that knows those labels, that loss, and notes on what failed.
    """
    ranks, compiler, quality, notes = harness.ranks, harness.compiler, Quality(), []
    held = [build_model(workload, compiler)]
    harness.progress.phase("warming up")

    def optional(work: Callable[..., Any], instead: Any, what: str) -> Any:
        def watched() -> Any:
            with workload.strategy.in_lockstep(held[0]):
                return work(held[0], workload, compiler)

        try:
            return attempt(watched, ranks, communicates=True, tolerated=_spares_the_step)
        except Stranded as stranded:
            raise stranded.__cause__ or stranded from None
        except Setback as setback:
            notes.append(f"{what}: {setback}")
        held.clear()  # a pass that broke off leaves FSDP in the middle of it
        release_memory(ranks.device)
        held.append(build_model(workload, compiler))
        return instead

    # distbench's other batches have as many labels in every row.
    if workload.batches.examples:
        workload = replace(workload, labelling=Labelling(shifted=True))
    if workload.batches.custom and all(ranks.gather(has_labels(workload.batches.make(0, workload.dp_rank)))):
        guess = "the loss is taken to be the mean over all labels that are not negative"
        labelling = optional(probe_labelling, Labelling(), f"{guess}, since probing it failed")
        workload = replace(workload, labelling=labelling)
    if workload.config.trains:
        quality.first_loss, _ = optional(evaluate, (None, None), "quality.first_loss is unknown")
    return held[0], workload, quality, notes


def _spares_the_step(error: Exception) -> bool:
    """Whether a training step might still run. It needs more memory than a pass without gradients."""
    return not is_out_of_memory(error) and not isinstance(error, BadInput | ModelFault)


def last_quality(
    model: nn.Module, workload: Workload, harness: Harness, first: Quality
) -> tuple[Quality, list[str]]:
    """Completes the quality, or notes why not. It is the model's last use, so a failure harms nothing."""
    config, quality = workload.config, replace(first)

    def take() -> None:
        quality.sample = task_type(config).sample(model, workload, harness.arm(config.arms[-1]))
        harness.progress.step("eager")
        quality.last_loss, quality.token_accuracy = evaluate(model, workload, harness.compiler)
        if not config.trains:  # the weights have not moved
            quality.first_loss = quality.last_loss

    try:
        attempt(take, harness.ranks, communicates=True)
    except Setback as setback:
        return quality, [f"quality.last_loss is unknown: {setback}"]
    return quality, []
