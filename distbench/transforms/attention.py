"""Chooses the implementation of attention."""

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    if config.attention != "auto":
        raise BadInput("attention takes only auto so far")
    return None
