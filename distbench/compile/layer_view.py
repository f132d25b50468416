"""Lets all blocks of a model share their compiled graphs while they use a KV cache.

A block picks its part of the cache with an integer attribute, and dynamo compiles a graph for each
value of it. Here each block is told that it is the first, and is shown its own part as the only one.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import Cache, EncoderDecoderCache


def as_first_layer(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    owners = [vars(part) for part in block.modules() if isinstance(vars(part).get("layer_idx"), int)]
    indices = {owner["layer_idx"] for owner in owners}
    if len(indices) != 1:
        return forward
    [index] = indices

    def run(*args: Any, **kwargs: Any) -> Any:
        cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
        view = None if cache is None else _view(cache, index)
        args = tuple(view if value is cache else value for value in args)
        kwargs = {key: view if value is cache else value for key, value in kwargs.items()}
        for owner in owners:
            owner["layer_idx"] = 0
        try:
            return forward(*args, **kwargs)
        finally:
            for owner in owners:
                owner["layer_idx"] = index
            if isinstance(cache, EncoderDecoderCache) and view is not None:
                cache.is_updated[index] = view.is_updated[0]

    return run


def _view(cache: Any, index: int) -> Any:
    """It shares the layer's object, so what the block stores lands in the real cache."""
    view = copy.copy(cache)
    if isinstance(cache, EncoderDecoderCache):
        view.self_attention_cache = _view(cache.self_attention_cache, index)
        view.cross_attention_cache = _view(cache.cross_attention_cache, index)
        view.is_updated = {0: cache.is_updated.get(index, False)}
    else:
        view.layers = [cache.layers[index]]
    return view
