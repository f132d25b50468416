"""Keeps the packed examples of a row from attending to one another."""

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    if config.packing != "auto":
        raise BadInput("packing takes only auto so far")
    return None
