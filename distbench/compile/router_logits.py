"""Lets dynamo trace a block of transformers whose router's logits are collected for an auxiliary loss.

The router's hook finds its list through a context variable, and reading one breaks the graph. Inside a
checkpoint, a break leaves the whole block uncompiled. The private collector is used here alone.
"""

import importlib
from collections.abc import Callable
from typing import Any

from torch import nn


def collects_router_logits(module: nn.Module) -> bool:
    configs = (getattr(part, "config", None) for part in module.modules())
    return any(getattr(config, "output_router_logits", False) for config in configs)


def with_plain_collector(compiled: Callable[..., Any]) -> Callable[..., Any]:
    try:
        collector = importlib.import_module("transformers.utils.output_capturing")._active_collector
    except (ImportError, AttributeError):  # a release that collects in another way
        return compiled

    def forward(*args: Any, **kwargs: Any) -> Any:
        collected = collector.get()
        # Which hidden states are kept depends on how many came before.
        if not collected or "hidden_states" in collected:
            return compiled(*args, **kwargs)
        # This is the collector's own way under compilation. The lists are empty for each block, since
        # dynamo guards on their lengths and would otherwise compile every block anew.
        own: dict[str, list[Any]] = {key: [] for key in collected}
        before = collector.compiling, collector.global_var
        collector.compiling, collector.global_var = True, own
        try:
            output = compiled(*args, **kwargs)
        finally:
            collector.compiling, collector.global_var = before
        for key, values in own.items():
            collected[key] += values
        return output

    return forward
