"""Registers the values of `parallel`, with what must be known of each before torch loads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    shards: bool = False
    communicates: bool = True
    takes_replicate: bool = False  # parallel.replicate
    takes_degrees: bool = False  # parallel.tensor, context and expert
    finds_unused: bool = False  # parallel.find_unused_parameters
    accumulates_offloaded: bool = True  # grad_accum works with parallel.cpu_offload


# The code of each is distbench/parallel/NAME.py, and its key is conf/parallel/NAME.yaml.
STRATEGIES = {
    "fsdp": Traits(shards=True, finds_unused=True, takes_degrees=True),
    "hsdp": Traits(shards=True, finds_unused=True, takes_replicate=True, takes_degrees=True),
    "fsdp1": Traits(shards=True, accumulates_offloaded=False),
    "ddp": Traits(finds_unused=True),
    "none": Traits(communicates=False),
}
SHARDED = tuple(name for name, traits in STRATEGIES.items() if traits.shards)


def strategies_with(trait: str) -> str:
    """Names them for a message, as in "parallel=fsdp, hsdp or ddp"."""
    *others, last = (name for name, traits in STRATEGIES.items() if getattr(traits, trait))
    return "parallel=" + " or ".join(filter(None, (", ".join(others), last)))
