"""Notes on timed steps whose figures are true, but may not mean what a reader takes them to."""

from collections.abc import Iterator, Sequence

import torch

from distbench.measure.steps import Stepper
from distbench.measure.timing import TimedStep
from distbench.results.health import too_small_a_step
from distbench.results.record import Result


def notes_on(steps: Sequence[dict[str, TimedStep]], stepper: Stepper, result: Result) -> Iterator[str]:
    workload = stepper.workload
    if any(len({arm.num_tokens for arm in step.values()}) > 1 for step in steps):
        yield "the arms generated different numbers of tokens, so compare decode_tokens_per_s"
    for name in workload.config.arms:
        if slowed := sum(any(step[name].retries_by_rank) for step in steps):
            yield (
                f"the allocator freed its cache and retried in {slowed} of the {len(steps)} {name} steps, "
                "which slows them; lower batch_size, or set PYTORCH_ALLOC_CONF=expandable_segments:True"
            )
    if result.compile and (graphs := result.compile.cuda_graphs):
        cause = f", as for {next(iter(graphs.skip_reasons))}" if graphs.skip_reasons else ""
        if not graphs.replays:
            yield f"no CUDA graph was replayed, so the compiled arm's figures are without them{cause}"
        elif graphs.skips:
            yield f"torch ran {graphs.skips} compiled graph(s) without CUDA graphs{cause}"
    rounded = [name for name, on in result.environment.get("tf32", {}).items() if on]
    if rounded and workload.precision.products == torch.float32:
        yield f"the model's code switched TF32 on for {' and '.join(rounded)}, so this is not full fp32"
    corpus, read = workload.batches.corpus, stepper.drawn * workload.batches.tokens_read(workload.config)
    if len(steps) > workload.config.steps and corpus is not None and read > len(corpus):
        yield f"the added steps read the first {len(corpus):,} tokens of the text again"
    arms, memory = result.arms().values(), result.environment.get("device_memory_bytes")
    if memory and "batch_size" not in result.chosen:
        fastest = min(arms, key=lambda arm: arm.step_ms or 0)
        used = max(arm.peak_memory_bytes or 0 for arm in arms)
        yield from too_small_a_step(fastest.step_ms, fastest.mfu, used / memory)
