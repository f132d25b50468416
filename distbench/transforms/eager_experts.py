"""Runs the experts of the reference one by one, since the grouped product has no fp64."""

from distbench.config.schema import Config
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply, ("reference",)) if hasattr(draft.module, "set_experts_implementation") else None


def _apply(site: Site) -> None:
    site.module.set_experts_implementation("eager")  # type: ignore[operator]
