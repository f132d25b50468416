"""When a tensor is close enough to the one that it is held against. docs/accuracy.md gives the reasons."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from distbench.accuracy.sketch import Sketch

NOISE_MULTIPLE = 3.0
# Relative to the tensor's own size, by the dtype of the matrix products.
FLOORS = {torch.float32: 2.0**-16, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-9}
BLUNT_BASELINE_ERROR = 0.25  # from here on, the allowance nears the size of the tensor itself
_FEW_ELEMENTS = 16  # below this, the baseline may be nearly exact by luck
_FEW_ELEMENTS_FLOORS = 4
_RANDOM_SIZE_FLOOR = 0.05
_CHUNK_ELEMENTS = 2**20

Sketches = dict[str, Sketch]  # by name, whose first word is the kind: see `kind_of`


@dataclass(frozen=True)
class Deviation:
    """How a tensor differs from its reference. All are root mean squares."""

    size: float  # of the reference
    error: float  # of the difference
    along: float  # of the part of the difference that is a multiple of the reference
    elements: int
    growth: float = 0.0  # how far the two sizes are apart

    def at_size(self, size: float) -> "Deviation":
        """The same relative errors in a tensor of that size."""
        factor = size / self.size
        return Deviation(size, factor * self.error, factor * self.along, self.elements, factor * self.growth)


Deviations = dict[str, Deviation]
_MISSING = Deviation(0.0, math.inf, math.inf, 0, math.inf)


@dataclass(frozen=True)
class Reading:
    """One measure of a tensor's error, beside what it is allowed."""

    tensor: str
    measure: str
    error: float
    allowance: float

    @property
    def excess(self) -> float:
        """At most 1 for a tensor that passes."""
        if not math.isfinite(self.error) or not math.isfinite(self.allowance):
            return math.inf
        return self.error / self.allowance if self.allowance else (math.inf if self.error else 0.0)


def failures(readings: list[Reading]) -> set[str]:
    return {reading.tensor for reading in readings if reading.excess > 1}


def kind_of(name: str) -> str:
    """One of loss, output, logits, gradient, norm, updated, state and integer."""
    return name.partition(" ")[0]


def is_exact(name: str) -> bool:
    """State and integers either match or jump, so their errors say nothing about their neighbours'."""
    return kind_of(name) in ("state", "integer")


def deviation(actual: Tensor, reference: Tensor, elements: int | None = None) -> Deviation:
    """`elements` is the size of the whole tensors, if these are their sketches."""
    if actual.shape != reference.shape:
        return _MISSING
    sums = torch.zeros(4, dtype=torch.float64, device=reference.device)
    chunks = (tensor.detach().flatten().split(_CHUNK_ELEMENTS) for tensor in (actual, reference))
    for found, exact in zip(*chunks, strict=True):
        found, exact = found.to(exact.device).double(), exact.double()
        difference = found - exact
        sums += torch.stack([exact @ exact, difference @ difference, difference @ exact, found @ found])
    square, squared_error, product, own_square = (sums / max(1, elements or reference.numel())).tolist()
    size = math.sqrt(square)
    along = abs(product) / size if size else 0.0
    return Deviation(
        size, math.sqrt(squared_error), along, reference.numel(), abs(math.sqrt(own_square) - size)
    )


def deviations(found: Sketches, reference: Sketches) -> Deviations:
    """Those of the reference's tensors, apart from state that rested in both."""
    differences = {}
    for name, exact in reference.items():
        own = found.get(name)
        if exact.resting and (own is None or own.resting):
            continue
        alike = own is not None and (own.shape, own.infinities) == (exact.shape, exact.infinities)
        differences[name] = (
            deviation(own.values, exact.values, math.prod(exact.shape)) if own and alike else _MISSING
        )
    return differences


def judge(
    found: Deviations,
    baselines: Sequence[Deviations],
    dtype: torch.dtype,
    by_size: bool = False,
    least_floors: Mapping[str, float] | None = None,
) -> list[Reading]:
    """Gives one reading for each tensor of the baseline: the nearest of its measures to failing.

    `by_size` also compares the sizes, which is the sharpest test of arms that drew other dropout masks.
    `least_floors` raises the floor of some kinds of tensor.
    """
    groups: dict[str, Deviations] = defaultdict(dict)
    for name in dict.fromkeys([*baselines[0], *found]):
        seen = [run[name] for run in baselines if name in run]
        # State that only the judged arm moved has no noise.
        base = max(seen, key=lambda d: d.error) if seen else Deviation(found[name].size, 0.0, 0.0, 1)
        groups[name if is_exact(name) else str(kind_of(name) == "gradient")][name] = base
    readings = []
    for noise in groups.values():
        resolved = [d for name, d in noise.items() if d.error < d.size and kind_of(name) != "loss"]
        usual_error = median(d.error / d.size for d in resolved) if resolved else 0.0
        usual_size = median(d.size for d in resolved) if resolved else 0.0
        for name, base in noise.items():
            own = found.get(name, _MISSING)
            floor = FLOORS[torch.float32 if kind_of(name) == "integer" else dtype]
            floor = max(floor, (least_floors or {}).get(kind_of(name), 0.0))
            measures = _measures(name, own, base, floor, usual_error, usual_size)
            if by_size:
                spread = max((run[name].growth for run in baselines if name in run), default=0.0)
                allowance = NOISE_MULTIPLE * spread + _RANDOM_SIZE_FLOOR * base.size + floor * usual_size
                measures.append(Reading(name, "size", own.growth, allowance))
            readings.append(max(measures, key=lambda reading: reading.excess))
    return readings


def typical_error(baseline: Deviations) -> float | None:
    """The median relative error of a baseline, which says how sharp the check is."""
    shares = [d.error / d.size for name, d in baseline.items() if d.size and not is_exact(name)]
    return median(shares) if shares else None


def _measures(
    name: str, found: Deviation, base: Deviation, floor: float, usual_error: float, usual_size: float
) -> list[Reading]:
    if base.error >= base.size:
        # Zero in theory, as a key bias's gradient is: only rounding is left, on the scale of its neighbours.
        return [Reading(name, "error", found.error, NOISE_MULTIPLE * base.error + floor * usual_size)]
    if base.elements < _FEW_ELEMENTS:
        floor *= _FEW_ELEMENTS_FLOORS
    noise = base.error if kind_of(name) == "loss" else max(base.error, usual_error * base.size)
    whole = Reading(name, "error", found.error, NOISE_MULTIPLE * noise + floor * base.size)
    # Rounding scatters in all directions and a wrong factor lies in one, so that one gets less room.
    scatter = noise * max(0.5, 2 * NOISE_MULTIPLE / math.sqrt(base.elements))
    return [whole, Reading(name, "scale", found.along, base.along + scatter + floor * base.size)]
