"""Notes on timed steps whose figures are true, but may not mean what a reader takes them to."""

from collections.abc import Iterator, Sequence

import torch

from distbench.measure.steps import Stepper
from distbench.measure.timing import TimedStep
from distbench.results.record import Result
from distbench.transforms.packing import DENSE_MASK


def notes_on(steps: Sequence[dict[str, TimedStep]], stepper: Stepper, result: Result) -> Iterator[str]:
    workload = stepper.workload
    if any(len({arm.num_tokens for arm in step.values()}) > 1 for step in steps):
        yield "the arms generated different numbers of tokens, so compare decode_tokens_per_s"
    if result.compile and (graphs := result.compile.cuda_graphs):
        cause = f", as for {next(iter(graphs.skip_reasons))}" if graphs.skip_reasons else ""
        if not graphs.replays:
            yield f"no CUDA graph was replayed, so the compiled arm's figures are without them{cause}"
        elif graphs.skips:
            yield f"torch ran {graphs.skips} compiled graph(s) without CUDA graphs{cause}"
    rounded = [name for name, on in result.environment.get("tf32", {}).items() if on]
    if rounded and workload.precision.products == torch.float32:
        yield f"the model's code switched TF32 on for {' and '.join(rounded)}, so this is not full fp32"
    masked = any(not kernel.startswith("packed") for kernel in result.attention_kernels or ())
    if (
        masked
        and result.data
        and result.data.packing == "pack"
        and not any(DENSE_MASK in n for n in result.notes)
    ):
        yield f"some of this model's attention needs {DENSE_MASK}, and scores pairs of examples too"
    corpus, read = workload.batches.corpus, stepper.drawn * workload.batches.tokens_read(workload.config)
    if len(steps) > workload.config.steps and corpus is not None and read > len(corpus):
        yield f"the added steps read the first {len(corpus):,} tokens of the text again"
    if len(steps) > workload.config.steps and (examples := workload.batches.examples):
        a_step = examples.members * workload.config.rows * workload.config.grad_accum
        if len(steps) * a_step > len(examples.rows(workload.config.seq_len)):
            yield f"the added steps took the first {len(examples.kept):,} examples again"
