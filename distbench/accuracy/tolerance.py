"""When a tensor is close enough to its fp64 reference. docs/method.md gives the reasons."""

import math
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

NOISE_MULTIPLE = 3.0
# Relative to the tensor's own size, by the dtype of the matrix products.
FLOORS = {torch.float32: 2.0**-16, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-9}
BLUNT_BASELINE_ERROR = 0.25  # from here on, the allowance nears the size of the tensor itself
_FEW_ELEMENTS = 16  # below this, the baseline may be nearly exact by luck
_FEW_ELEMENTS_FLOORS = 4
_CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Deviation:
    """How a tensor differs from its reference. All three are root mean squares."""

    size: float  # of the reference
    error: float  # of the difference
    along: float  # of the part of the difference that is a multiple of the reference
    elements: int


@dataclass(frozen=True)
class Finding:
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


def deviation(actual: Tensor, reference: Tensor) -> Deviation:
    if actual.shape != reference.shape:
        return Deviation(0.0, math.inf, math.inf, reference.numel())
    sums = torch.zeros(3, dtype=torch.float64, device=reference.device)
    chunks = (tensor.detach().flatten().split(_CHUNK_ELEMENTS) for tensor in (actual, reference))
    for found, exact in zip(*chunks, strict=True):
        exact = exact.double()
        difference = found.to(exact.device).double() - exact
        sums += torch.stack([exact @ exact, difference @ difference, difference @ exact])
    square, squared_error, product = (sums / max(1, reference.numel())).tolist()
    size = math.sqrt(square)
    return Deviation(size, math.sqrt(squared_error), abs(product) / size if size else 0.0, reference.numel())


def judge(
    found: dict[str, Deviation], baselines: list[dict[str, Deviation]], dtype: torch.dtype
) -> list[Finding]:
    """One finding for each tensor of the baseline: the nearer of its two measures to failing."""
    noise = {name: max((run[name] for run in baselines), key=lambda d: d.error) for name in baselines[0]}
    resolved = [d for name, d in noise.items() if d.error < d.size and not name.startswith("loss")]
    usual_error = median(d.error / d.size for d in resolved) if resolved else 0.0
    usual_size = median(d.size for d in resolved) if resolved else 0.0
    missing = Deviation(0.0, math.inf, math.inf, 0)
    return [
        _judge_one(name, found.get(name, missing), base, FLOORS[dtype], usual_error, usual_size)
        for name, base in noise.items()
    ]


def baseline_error(baseline: dict[str, Deviation]) -> float | None:
    """The median relative error of plain eager code, which says how sharp the check is."""
    shares = [d.error / d.size for d in baseline.values() if d.size]
    return median(shares) if shares else None


def _judge_one(
    name: str, found: Deviation, base: Deviation, floor: float, usual_error: float, usual_size: float
) -> Finding:
    if base.error >= base.size:
        # Zero in theory, as a key bias's gradient is: only rounding is left, on the scale of its neighbours.
        return Finding(name, "error", found.error, NOISE_MULTIPLE * base.error + floor * usual_size)
    if base.elements < _FEW_ELEMENTS:
        floor *= _FEW_ELEMENTS_FLOORS
    noise = base.error if name.startswith("loss") else max(base.error, usual_error * base.size)
    whole = Finding(name, "error", found.error, NOISE_MULTIPLE * noise + floor * base.size)
    # Rounding scatters in all directions and a wrong factor lies in one, so that one gets less room.
    scatter = noise * max(0.5, 2 * NOISE_MULTIPLE / math.sqrt(base.elements))
    scale = Finding(name, "scale", found.along, base.along + scatter + floor * base.size)
    return max(whole, scale, key=lambda finding: finding.excess)


def judge_full_size_loss(compiled: float, eager: float, dtype: torch.dtype) -> Finding:
    allowance = _FEW_ELEMENTS_FLOORS * FLOORS[dtype] * abs(eager)
    return Finding("loss at full size", "error", abs(compiled - eager), allowance)


def judge_update(name: str, after: Tensor, expected: Tensor, before: Tensor) -> Finding:
    """The update is a few operations on each element, so fp32's own rounding bounds the error."""
    found, update = deviation(after, expected), deviation(before, expected).error
    rounding = NOISE_MULTIPLE * torch.finfo(torch.float32).eps / 2 * found.size
    return Finding(name, "error", found.error, rounding + FLOORS[torch.float32] * update)
