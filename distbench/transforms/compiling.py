"""Gives the blocks, or the whole model, a compiled forward beside the eager one."""

import torch
from torch import nn

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    methods, generates = config.model.eager_methods, config.generates
    _keep_eager(draft.module, methods)  # refuses a name that matches nothing

    def apply(site: Site) -> None:
        if site.compiler.settings.name != "none":  # a plan compiles nothing either
            _keep_eager(site.module, methods)
            recomputes = "recompute_pointwise" in site.recipe.levers
            site.compiler.apply(site.module, site.blocks, generates, recomputes)

    changes = [f"{name} is never compiled" for name in methods]
    changes += ["compiled code draws its random numbers as eager code does"] * config.model.eager_random
    whole = "compiled" in config.arms and config.compile.scope == "block" and not draft.blocks
    notes = ["no blocks were found, so the model is compiled whole"] * whole
    return Transform(apply, changes=changes, notes=notes)


def _keep_eager(module: nn.Module, methods: list[str]) -> None:
    """Makes each Class.method a graph break instead of something to trace."""
    for method in methods:
        class_name, _, name = method.rpartition(".")
        owners = [
            part for part in module.modules() if type(part).__name__ == class_name and hasattr(part, name)
        ]
        if not owners:
            raise BadInput(f"model.eager_methods: no module of this model has {method}")
        for owner in owners:
            setattr(owner, name, torch.compiler.disable(getattr(owner, name)))
