"""The statistics behind the speed-up and its interval."""

import math
from collections.abc import Sequence

import numpy as np

_RESAMPLES = 2000


def t_quantile(probability: float, degrees: float) -> float:
    """The quantile of Student's t, for a probability above one half and one degree of freedom or more."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle) ** (degrees - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.abs(np.cos(angles)) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], angles))


def speedup_interval(eager_ms: Sequence[float], compiled_ms: Sequence[float]) -> list[float] | None:
    """A 95% interval for the ratio of the medians, from steps timed in pairs. None for a single pair.

    Pairs are resampled whole, so drift that both arms share cancels. The bootstrap gives only the
    standard error: its own percentiles are too narrow for ten pairs.
    """
    pairs = len(eager_ms)
    if pairs < 2:
        return None
    eager, compiled = np.asarray(eager_ms), np.asarray(compiled_ms)
    generator = np.random.default_rng(0)
    draws = (generator.integers(pairs, size=pairs) for _ in range(_RESAMPLES))
    logs = [math.log(np.median(eager[draw]) / np.median(compiled[draw])) for draw in draws]
    reach = t_quantile(0.975, pairs - 1) * float(np.std(logs)) * math.sqrt(pairs / (pairs - 1))
    ratio = float(np.median(eager) / np.median(compiled))
    return [ratio * math.exp(-reach), ratio * math.exp(reach)]
