"""Measures the most promising candidates within a budget, and checks the winner."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

import numpy as np

from distbench.common.console import say
from distbench.common.eta import time_left
from distbench.results.record import GOOD_STATUSES, Arm, Result
from distbench.results.stats import LAUNCH_NOISE, assumed_noise, launch_ratio
from distbench.search.search import Candidate

# (candidate, whether to check its accuracy) for each launch; each gives a result, or None if it never ran.
Measure = Callable[[Sequence[tuple[Candidate, bool]]], list[Result | None]]
_PLAN_ERROR = 0.1  # how far a plan may misjudge the effect of one setting
_OPTIMISM = 1.0  # in standard deviations
_MOST_CHECKS = 3


@dataclass
class Measured:
    """A candidate with the results of its launches."""

    candidate: Candidate
    results: list[Result | None] = field(default_factory=list)

    @property
    def arms(self) -> list[Arm]:
        """The arm that counts, of each launch; none if any launch failed."""
        good = [result for result in self.results if result and result.status in GOOD_STATUSES]
        arms = [arm for result in good if (arm := result.main_arm) and arm.step_ms]
        return arms if len(arms) == len(self.results) else []

    @property
    def peak_memory_bytes(self) -> int | None:
        """Of either arm, since the winning command runs both."""
        arms = (arm for result in self.results if result for arm in result.arms().values())
        return max((arm.peak_memory_bytes for arm in arms if arm.peak_memory_bytes), default=None)

    @property
    def rates(self) -> list[float]:
        return [arm.sequences_per_s for arm in self.arms if arm.sequences_per_s]

    @property
    def rate(self) -> float:
        return self.mean("sequences_per_s") or 0.0

    def mean(self, figure: str) -> float | None:
        values = [value for arm in self.arms if (value := getattr(arm, figure))]
        return geometric_mean(values) if values else None

    def fault(self, memory_limit: int | None) -> str | None:
        for result in self.results:
            if result is None or result.status not in GOOD_STATUSES:
                return result.status if result else "not run"
        return "over the limit" if memory_limit and (self.peak_memory_bytes or 0) > memory_limit else None

    def ties_with(self, other: "Measured") -> bool:
        ratio = launch_ratio(self.rates, other.rates, assumed_noise([*self.arms, *other.arms]))
        return ratio.low <= 1 <= ratio.high


def most_promising(
    candidates: Sequence[Candidate], trials: Sequence[Measured], count: int
) -> list[Candidate]:
    """Learns how the plan errs for each setting from the runs so far, and favours settings not yet seen.

    It is a Bayesian linear regression of log(measured / planned) on the settings.
    """
    pairs = sorted({pair for candidate in candidates for pair in candidate.settings.items()})
    features = {c: np.array([10.0, *(pair in c.settings.items() for pair in pairs)]) for c in candidates}
    mean, covariance = np.zeros(len(pairs) + 1), _PLAN_ERROR**2 * np.eye(len(pairs) + 1)

    def learn(candidate: Candidate, error: float | None) -> None:
        nonlocal mean, covariance
        x = features[candidate]
        gain = covariance @ x / (x @ covariance @ x + LAUNCH_NOISE**2)
        mean = mean if error is None else mean + gain * (error - mean @ x)
        covariance = covariance - np.outer(gain, x @ covariance)

    def upper_bound(candidate: Candidate) -> float:
        x = features[candidate]
        return math.log(candidate.rate) + mean @ x + _OPTIMISM * math.sqrt(x @ covariance @ x)

    for trial in trials:
        learn(trial.candidate, math.log(trial.rate / trial.candidate.rate) if trial.rate else None)
    left = [
        candidate for candidate in candidates if all(trial.candidate is not candidate for trial in trials)
    ]
    chosen: list[Candidate] = []
    while left and len(chosen) < count:
        chosen.append(max(left, key=upper_bound))
        left.remove(chosen[-1])
        learn(chosen[-1], None)  # so that runs that start together try different things
    return chosen


def run_trials(
    candidates: Sequence[Candidate],
    measure: Measure,
    budget_s: float,
    most_runs: int,
    at_a_time: int,
    memory_limit: int | None,
    own: Candidate | None = None,
) -> list[Measured]:
    """The winner first, then the others by speed, then those with a fault. One run is kept for the check.

    The user's `own` settings run first, and at least one other candidate follows, whatever the limits.
    """
    trials = [Measured(own, measure([(own, False)]))] if own else []
    least = min(len(trials) + 1, len(candidates))
    while True:
        seconds = [result.seconds or 0 for trial in trials for result in trial.results if result]
        affordable = int((budget_s - sum(seconds)) / max(seconds)) - 1 if any(seconds) else 1
        left = max(least - len(trials), min(affordable, min(most_runs - 1, len(candidates)) - len(trials)))
        if not (chosen := most_promising(candidates, trials, min(at_a_time, left))):
            break
        if any(seconds):
            rounds = math.ceil(left / at_a_time) + 1  # with the check
            wait = time_left(sum(seconds), len(seconds), len(seconds) + rounds)
            say(f"{len(trials)} of about {len(trials) + left + 1} runs done, {wait}")
        results = measure([(candidate, False) for candidate in chosen])
        trials += [Measured(candidate, [result]) for candidate, result in zip(chosen, results, strict=True)]

    def order(trial: Measured) -> tuple[bool, float]:
        return trial.fault(memory_limit) is not None, -trial.rate

    trials.sort(key=order)
    for trial in trials[:_MOST_CHECKS]:
        if not trial.fault(memory_limit):
            say(f"{sum(len(each.results) for each in trials)} run(s) done; checking the fastest that is left")
            trial.results += measure([(trial.candidate, True)])
            if not trial.fault(memory_limit):
                return [trial, *sorted((other for other in trials if other is not trial), key=order)]
    return sorted(trials, key=order)
