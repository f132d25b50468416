"""Compares steps that take turns, by the ratios within each round, so that drift cancels."""

import random
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import NamedTuple, TypeVar

import numpy as np

from distbench.results.stats import t_quantile

T = TypeVar("T")
_ORDER = random.Random(0)


class Cost(NamedTuple):
    """Of one step, in milliseconds."""

    wall: float  # of the slowest rank
    processor: float  # of all threads, in the mean of the ranks; it leaves out waiting and other programs


def cost_of(by_rank: Sequence[tuple[float, float]]) -> Cost:
    walls, processors = zip(*by_rank, strict=True)
    return Cost(max(walls), fmean(processors))


def alternate(steps: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round has another order, which is the same in every rank."""
    samples: dict[str, list[T]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name in _ORDER.sample(list(steps), len(steps)):
            samples[name].append(steps[name]())
    return samples


def paired_ratio(over: Sequence[float], under: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of the rounds' ratios and its 95% interval, by Tukey and McLaughlin's trimmed t.

    A fifth is trimmed from each end, since a disturbance hits one step of a round and not the other.
    """
    logs = np.sort(np.log(np.divide(over, under)))
    cut = len(logs) // 5
    kept = logs[cut : len(logs) - cut]
    error = logs.clip(kept[0], kept[-1]).std(ddof=1) * np.sqrt(len(logs)) / len(kept)
    reach = t_quantile(0.975, len(kept) - 1) * error
    return np.exp(kept.mean()), np.exp(kept.mean() - reach), np.exp(kept.mean() + reach)


def ratio(over: Sequence[float], under: Sequence[float]) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*paired_ratio(over, under))


def ratios(over: Sequence[Cost], under: Sequence[Cost]) -> str:
    columns = zip(Cost._fields, zip(*over, strict=True), zip(*under, strict=True), strict=True)
    return ", ".join(f"{name} {ratio(first, second)}" for name, first, second in columns)


def median_ms(costs: Sequence[Cost]) -> float:
    return median(cost.wall for cost in costs)
