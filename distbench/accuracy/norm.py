"""The global norm that `max_grad_norm` clips by, and the clipping.

Adam's first step is the same for a gradient of any length, so the update would show a fault in neither.
"""

import math
from collections.abc import Iterable

from torch import Tensor

from distbench.accuracy.sketch import CHUNK_ELEMENTS, as_real
from distbench.accuracy.tolerance import NOISE_MULTIPLE, Deviations, Reading, kind_of
from distbench.parallel.mesh import SHARDS, TENSOR, Mesh

NORM, CLIPPED = "norm of all gradients", "norm after clipping"
_SUMMING_ERROR = 2.0**-12  # of billions of squares in fp32
_SKETCH_ERROR = 0.04  # five standard deviations of the length of one sketch
_EPSILON = 1e-6  # that torch's rule adds to the norm


def exact_norm(parts: Iterable[Tensor | None], mesh: Mesh) -> float:
    """In fp64, and over the control group, so that it shares no step with the run's own."""
    square = 0.0
    for part in (part for part in parts if part is not None):
        device = "cpu" if part.device.type == "mps" else part.device
        chunks = as_real(part.to_dense()).flatten().split(CHUNK_ELEMENTS)
        square += float(sum(chunk.to(device).double().square().sum() for chunk in chunks))
    copies = mesh.ranks.world_size // mesh.size(SHARDS) // mesh.size(TENSOR)
    return math.sqrt(sum(mesh.ranks.gather(square)) / copies)


def judge_clipping(found: float, before: float, after: float, most: float) -> list[Reading]:
    """Holds the run's norm against that of its own gradients, which have been judged one by one."""
    clipped = before * min(1.0, most / (before + _EPSILON))
    return [
        Reading(NORM, "error", abs(found - before), _SUMMING_ERROR * before),
        Reading(CLIPPED, "error", abs(after - clipped), _SUMMING_ERROR * clipped),
    ]


def judge_against_reference(found: float, baseline: Deviations, elements: dict[str, int]) -> Reading:
    """The reference's gradients of all ranks' rows exist only as sketches, so this is the coarser test."""
    gradients = [(each, elements[name]) for name, each in baseline.items() if kind_of(name) == "gradient"]
    exact = math.sqrt(sum(each.size**2 * count for each, count in gradients))
    noise = math.sqrt(sum(each.error**2 * count for each, count in gradients))
    return Reading(NORM, "error", abs(found - exact), NOISE_MULTIPLE * noise + _SKETCH_ERROR * exact)
