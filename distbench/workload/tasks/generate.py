"""One generation step: a whole call of `generate`, from the prompt to the last token."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from distbench.config.schema import SHARDED
from distbench.data.batches import Batch
from distbench.models.weights import mix_seed
from distbench.workload import decoding
from distbench.workload.prepare import Workload
from distbench.workload.tasks.infer import Decoded, Inference
from distbench.workload.tasks.train import Mark, unmarked


class Clock(transformers.StoppingCriteria):
    """Stops nothing. `generate` consults it once for each token, just after choosing it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = time.perf_counter()
        self.token_ms: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.token_ms.append(1000 * (time.perf_counter() - self.start))
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def real_lengths(tokens: Tensor, ends: list[int]) -> Tensor:
    """For each row, the tokens up to and including its first end token. Padding follows that."""
    ended = torch.isin(tokens, torch.tensor(ends, dtype=tokens.dtype, device=tokens.device))
    return ((ended.cumsum(1) - ended.long()) == 0).sum(1)


@dataclass(frozen=True)
class Generated:
    prompts: Batch
    tokens: Tensor  # the new ones, a row for each returned sequence
    token_ms: list[float]


class Generation(Inference):
    """With `plain`, it is generation as the library does it by default, on this rank alone."""

    def __init__(self, model: nn.Module, workload: Workload, plain: bool = False) -> None:
        super().__init__(model, workload)
        self.settings = copy.deepcopy(workload.generation_config)
        if plain:
            self.settings.cache_implementation = None
        # A rank whose sequences have ended must go on gathering parameters for the others.
        self._synced = not plain and workload.config.parallel.name in SHARDED
        self._rank = torch.distributed.get_rank()
        self._generator: Any = None
        self.last: Generated | None = None

    def step(self, batches: list[Batch], mark: Mark = unmarked) -> None:
        with mark("forward"):
            self.last = self.generate(batches[0])

    def generate(self, batch: Batch, on_logits: Callable[[Tensor], Tensor] | None = None) -> Generated:
        """`on_logits` sees the last logits of each pass, and returns those that the search gets."""
        device = next(value.device for value in batch.values())
        # The same for every call, so that both arms sample alike.
        torch.manual_seed(mix_seed(self.workload.config.seed, self._rank))
        clock = Clock(device)
        prompts: Batch = {}

        def intercept(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if on_logits:
                output["logits"] = on_logits(output["logits"][:, -1])[:, None]

        def run(module: nn.Module) -> dict[str, Tensor]:
            if self._generator is None:
                self._generator = decoding.generator_of(module)
            encoder_decoder = decoding.is_encoder_decoder(module)
            prompts.update(decoding.make_prompts(batch, encoder_decoder, self.settings.pad_token_id))
            options = {
                "stopping_criteria": transformers.StoppingCriteriaList([clock]),
                "synced_gpus": self._synced,
            }
            with module.register_forward_hook(intercept):
                return {"tokens": decoding.generate(self._generator, prompts, self.settings, **options)}

        with torch.no_grad(), self.workload.precision.autocast(device):
            tokens = self.model(run=run)["tokens"]
        return Generated(prompts, tokens, clock.token_ms)

    def lengths(self, generated: Generated) -> Tensor:
        return real_lengths(generated.tokens, decoding.end_tokens(self.settings.eos_token_id))

    def decoded(self) -> Decoded | None:
        if self.last is None:
            return None
        return Decoded(int(self.lengths(self.last).sum()), len(self.last.tokens), self.last.token_ms)
