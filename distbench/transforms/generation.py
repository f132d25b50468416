"""Makes `module(run=function)` call `function(module)`, for task=generate.

The whole of generation then lies inside one call of the root, so every strategy gathers the root's
parameters for it, just as for a forward pass.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from distbench.config.schema import Config
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply, ("arms", "baseline", "reference")) if config.generates else None


def _apply(site: Site) -> None:
    module, forward = site.module, site.module.forward

    @wraps(forward)
    def dispatch(*args: Any, run: Callable[[nn.Module], Any] | None = None, **kwargs: Any) -> Any:
        return run(module) if run else forward(*args, **kwargs)

    module.forward = dispatch
