"""The statistics behind the speed-up, its interval, and the comparison of launches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, median

import numpy as np

from distbench.results.record import Arm

LAUNCH_NOISE = 0.05  # how much launches are taken to differ, where there are too few to measure it
_RESAMPLES = 2000
_AT_A_TIME = 200  # bounds the memory for a run of many steps
_NORMAL_95 = 1.96
_NORMAL_POWER_90 = 1.28


@cache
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
    logs = []
    for _ in range(_RESAMPLES // _AT_A_TIME):
        draws = generator.integers(pairs, size=(_AT_A_TIME, pairs))
        logs.append(np.log(np.median(eager[draws], axis=1) / np.median(compiled[draws], axis=1)))
    reach = t_quantile(0.975, pairs - 1) * float(np.std(logs))
    ratio = float(np.median(eager) / np.median(compiled))
    return [ratio * math.exp(-reach), ratio * math.exp(reach)]


@dataclass(frozen=True)
class Ratio:
    """One set of launches over another, with its interval."""

    base: float
    new: float
    low: float
    high: float
    noise: float  # the standard deviation between launches, as a share
    assumed: bool  # there were too few launches to measure the noise

    @property
    def value(self) -> float:
        return self.new / self.base


def launch_ratio(
    base: Sequence[float], new: Sequence[float], least_noise: float, confidence: float = 0.95
) -> Ratio:
    """Compares positive figures, one a launch, by Yuen's pooled t interval on their logarithms.

    The launch is the unit, since the steps of one launch share its luck. From five launches up, a fifth
    is trimmed from each end, so that one disturbed launch neither makes nor hides a change.
    """
    (base_mean, base_squares, base_kept), (new_mean, new_squares, new_kept) = map(_trimmed, (base, new))
    degrees = base_kept + new_kept - 2
    noise = math.sqrt((base_squares + new_squares) / degrees) if degrees else 0.0
    assumed = degrees < 2
    if assumed:
        noise = max(noise, least_noise)
    probability = (1 + confidence) / 2
    quantile = NormalDist().inv_cdf(probability) if assumed else t_quantile(probability, degrees)
    reach = quantile * noise * math.sqrt(1 / base_kept + 1 / new_kept)
    change = new_mean - base_mean
    low, high = math.exp(change - reach), math.exp(change + reach)
    return Ratio(math.exp(base_mean), math.exp(new_mean), low, high, noise, assumed)


def launch_interval(values: Sequence[float]) -> list[float]:
    """A 95% t interval for the geometric mean of two or more launches."""
    logs = np.log(values)
    reach = t_quantile(0.975, len(logs) - 1) * float(logs.std(ddof=1)) / math.sqrt(len(logs))
    return [math.exp(logs.mean() - reach), math.exp(logs.mean() + reach)]


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """The trimmed mean of the logarithms, their winsorised sum of squares, and how many were kept."""
    logs = sorted(map(math.log, values))
    cut = len(logs) // 5
    kept = logs[cut : len(logs) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre = math.fsum(winsorised) / len(winsorised)
    return math.fsum(kept) / len(kept), math.fsum((x - centre) ** 2 for x in winsorised), len(kept)


def launches_needed(noise: float, change: float) -> int:
    """The launches a side that tell a change of this share from none, about nine times in ten."""
    # The added launch makes up for Student's t being wider than the normal curve.
    return math.ceil(2 * ((_NORMAL_95 + _NORMAL_POWER_90) * noise / math.log1p(change)) ** 2) + 1


def assumed_noise(arms: Iterable[Arm | None], least: float = LAUNCH_NOISE) -> float:
    """How far launches are taken to differ: at least as far as a median step lies above the fastest."""
    samples = (arm.samples_ms for arm in arms if arm and arm.samples_ms)
    return max([least, *(math.log(median(each) / min(each)) for each in samples)])
