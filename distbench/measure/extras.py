"""The passes around the timed steps. Nothing that goes wrong in them may cost the measurement."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from distbench.compile.compiler import Compiler
from distbench.data.batches import Labelling
from distbench.data.labels import has_labels
from distbench.errors import BadInput, ModelFault, is_out_of_memory
from distbench.guard.job import Job
from distbench.measure.quality import evaluate, probe_labelling
from distbench.parallel.lockstep import in_lockstep
from distbench.runtime.attempts import Setback, Stranded, attempt
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory
from distbench.workload.prepare import Workload, build_model


def open_model(workload: Workload, ranks: Ranks, compiler: Compiler, job: Job) -> tuple[nn.Module, Workload]:
    """Builds the model, learns how it counts its labels, and takes its loss before training."""
    held = [build_model(workload, ranks, compiler)]
    job.phase("warming up")

    def optional(work: Callable[[], Any], instead: Any, what: str) -> Any:
        def watched() -> Any:
            with in_lockstep(held[0], ranks):
                return work()

        try:
            return attempt(watched, ranks, communicates=True, tolerated=_spares_the_step)
        except Stranded as stranded:
            raise stranded.__cause__ or stranded from None
        except Setback as setback:
            job.result.notes.append(f"{what}: {setback}")
        held.clear()  # a pass that broke off leaves FSDP in the middle of it
        release_memory(ranks.device)
        held.append(build_model(workload, ranks, compiler))
        return instead

    # distbench's own batches have as many labels in every row.
    if workload.batches.custom and all(ranks.gather(has_labels(workload.batches.make(0, ranks.rank)))):
        labelling = optional(
            lambda: probe_labelling(held[0], workload, ranks, compiler),
            Labelling(),
            "the loss is taken to be the mean over all labels that are not negative, since probing it failed",
        )
        workload = replace(workload, labelling=labelling)
    if workload.config.task == "train":
        job.result.quality.first_loss, _ = optional(
            lambda: evaluate(held[0], workload, ranks, compiler),
            (None, None),
            "quality.first_loss is unknown",
        )
    return held[0], workload


def _spares_the_step(error: Exception) -> bool:
    """Whether a training step might still run. It needs more memory than a pass without gradients."""
    return not is_out_of_memory(error) and not isinstance(error, BadInput | ModelFault)


def take_last_quality(
    model: nn.Module, workload: Workload, ranks: Ranks, compiler: Compiler, job: Job
) -> None:
    """The last use of the model, so a failure harms nothing else."""
    config, quality = workload.config, job.result.quality

    def take() -> None:
        if config.task == "generate" and config.model.pretrained:
            from distbench.measure.generation import text_sample  # transformers takes seconds to import

            job.step(config.arms[-1])
            with compiler.arm(config.arms[-1]):
                quality.sample = text_sample(model, workload, ranks.rank)
        job.step("eager")
        quality.last_loss, quality.token_accuracy = evaluate(model, workload, ranks, compiler)
        if config.task != "train":  # the weights have not moved
            quality.first_loss = quality.last_loss

    try:
        attempt(take, ranks, communicates=True)
    except Setback as setback:
        job.result.notes.append(f"quality.last_loss is unknown: {setback}")
