"""One static KV cache for all of a model's generations, as CUDA graphs need.

transformers makes a new cache in each call, whose tensors appear in the first forward pass. If that pass
is compiled, it does not mark their addresses as fixed, and inductor then records no graph that writes to
them. So the cache of the first call, which is an eager one, serves all later calls of both arms.
"""

import copy
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from distbench.data.batches import Batch
from distbench.workload.decoding import CACHE


@dataclass
class KeptCache:
    cache: transformers.Cache | None = None
    rows: int = 0
    prompt_length: int = 0

    def lend(
        self, prompts: Batch, settings: transformers.GenerationConfig
    ) -> tuple[transformers.GenerationConfig, dict[str, Any]]:
        """The settings and options with which `generate` takes the emptied cache, if it suits."""
        tokens = next(iter(prompts.values()))
        rows, length = len(tokens), tokens.shape[-1]
        # A cross-attention cache has no room to spare, and no mask for it.
        exact = isinstance(self.cache, transformers.EncoderDecoderCache)
        fits = length == self.prompt_length if exact else length <= self.prompt_length
        if self.cache is None or rows != self.rows or not fits:
            self.cache, self.rows, self.prompt_length = None, rows, length
            return settings, {}
        self.cache.reset()
        settings = copy.copy(settings)
        settings.cache_implementation = None
        return settings, {CACHE: self.cache}

    def take(self, output: Any) -> None:
        if self.cache is None:
            caches = (value for value in output.values() if isinstance(value, transformers.Cache))
            self.cache = next((cache for cache in caches if cache.is_compileable), None)


def kept_cache(module: nn.Module) -> KeptCache:
    """It belongs to the model, since the timing and the check each have a task of their own."""
    return vars(module).setdefault("_distbench_kept_cache", KeptCache())
