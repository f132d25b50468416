"""What the degrees of a run mean to those who read it: its mesh in words, and the ranks that have a batch.

`settings` are dotted keys, as a setup has them. Those of an older release lack the degrees.
"""

import math
from collections.abc import Mapping
from typing import Any

from distbench.common.units import format_size
from distbench.config.schema import DEGREES
from distbench.results.record import Sharding

DEGREE_KEYS = tuple(f"parallel.{axis}" for axis in DEGREES)
FORCED_BALANCE = "routing forced to balance"
# A reader takes these values for granted, so a run with any other is named after it even when it is alone.
PLAIN: dict[str, Any] = dict.fromkeys(DEGREE_KEYS, 1) | {"routing": "learned"}


def marks(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The degrees above 1, and a routing that is forced."""
    return {key: settings[key] for key, plain in PLAIN.items() if settings.get(key, plain) != plain}


def mark_words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in marks(settings).items()]


def has_degrees(settings: Mapping[str, Any]) -> bool:
    return any(key in DEGREE_KEYS for key in marks(settings))


def ranks_a_batch(settings: Mapping[str, Any]) -> int:
    sizes = (settings.get(key) for key in ("parallel.tensor", "parallel.context"))
    return math.prod(size for size in sizes if isinstance(size, int) and size > 1)


def data_parallel_ranks(settings: Mapping[str, Any]) -> int | None:
    """How many different batches a micro-step has. None if the ranks are unknown, or make no such mesh."""
    ranks, sharing = settings.get("world_size"), ranks_a_batch(settings)
    return ranks // sharing if isinstance(ranks, int) and ranks % sharing == 0 else None


def global_batch(settings: Mapping[str, Any]) -> int | None:
    """The rows of a step, over all ranks."""
    factors = [data_parallel_ranks(settings), settings.get("batch_size"), settings.get("grad_accum")]
    counts = [factor for factor in factors if isinstance(factor, int)]
    return math.prod(counts) if len(counts) == len(factors) else None


def is_split(axes: Mapping[str, int]) -> bool:
    """Whether a mesh has more than data-parallel axes."""
    return any(axes.get(axis, 1) > 1 for axis in DEGREES)


def describe_axes(axes: Mapping[str, int]) -> str:
    """The sizes that are joined by x multiply to the ranks. The expert ranks are among those of dp_shard."""
    grid = " x ".join(f"{axis} {size}" for axis, size in axes.items() if axis != "expert")
    return grid + (f", expert {axes['expert']} within dp_shard" if axes.get("expert", 1) > 1 else "")


def describe_mesh(sharding: Sharding) -> str:
    """As it was read from the live model."""
    acting = {"sequence": sharding.sequence_parallel, "loss": sharding.loss_parallel}
    kinds = " and ".join(kind for kind, acts in acting.items() if acts)
    return describe_axes(sharding.axes) + (f", with {kinds} parallelism" if kinds else "")


def describe_bytes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
