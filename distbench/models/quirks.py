"""Lends the catalogue's knowledge of an awkward architecture to a hub model with the same parts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml
from torch import nn

from distbench.config.compose import conf_dir
from distbench.config.schema import ModelConfig


def with_known_quirks(model: ModelConfig, module: nn.Module) -> ModelConfig:
    """Only where the user has left all of it to distbench."""
    if not model.hub or model.wrap != "auto" or model.eager_methods or model.eager_random:
        return model
    classes = {type(part).__name__ for part in module.modules()}
    for known in _catalogue():
        if known.get("eager_random") and classes >= set(known["wrap"]):
            methods = [name for name in known.get("eager_methods", ()) if name.partition(".")[0] in classes]
            return replace(model, wrap=known["wrap"], eager_methods=methods, eager_random=True)
    return model


def with_known_plan(model: ModelConfig, module: nn.Module) -> ModelConfig:
    """A hub model takes the tensor plan that the catalogue has for its class."""
    if not model.hub or model.tensor_plan:
        return model
    alike = (known for known in _catalogue() if known.get("architecture") == type(module).__name__)
    return replace(model, tensor_plan=next(filter(None, (each.get("tensor_plan") for each in alike)), {}))


def _catalogue() -> Iterator[dict[str, Any]]:
    for path in sorted((conf_dir() / "model").glob("*.yaml")):
        yield yaml.safe_load(path.read_text(encoding="utf-8"))
