"""Lends the catalogue's knowledge of an awkward architecture to a hub model with the same parts."""

from dataclasses import replace

import yaml
from torch import nn

from distbench.config.compose import conf_dir
from distbench.config.schema import ModelConfig


def with_known_quirks(model: ModelConfig, module: nn.Module) -> ModelConfig:
    """Only where the user has left all of it to distbench."""
    if not model.hub or model.wrap != "auto" or model.eager_methods or model.eager_random:
        return model
    classes = {type(part).__name__ for part in module.modules()}
    for path in sorted((conf_dir() / "model").glob("*.yaml")):
        known = yaml.safe_load(path.read_text(encoding="utf-8"))
        if known.get("eager_random") and classes >= set(known["wrap"]):
            methods = [name for name in known.get("eager_methods", ()) if name.partition(".")[0] in classes]
            return replace(model, wrap=known["wrap"], eager_methods=methods, eager_random=True)
    return model
