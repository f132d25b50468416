"""From the readings of all ranks to one verdict, and to the words for what was compared."""

import math
from collections import Counter
from collections.abc import Iterable

from distbench.accuracy.tolerance import Reading, failures, kind_of
from distbench.accuracy.trial import Judged
from distbench.results.record import Accuracy, Worst
from distbench.runtime.ranks import Ranks

_NOUNS = {
    "output": "output(s)",
    "logits": "tokens' logits",
    "integer": "integer tensor(s)",
    "gradient": "gradient(s)",
    "updated": "update(s)",
    "state": "moving buffer(s)",
}


def find_worst(accuracy: Accuracy, judged: list[Judged], ranks: Ranks) -> tuple[Judged, set[str]] | None:
    """Fills in the worst tensor. Returns the first comparison that failed, with its failed tensors."""
    worst_excess = -1.0
    for each in judged:
        own = max(each.readings, key=lambda reading: reading.excess, default=None)
        by_rank = ranks.gather((own, failures(each.readings)))
        found = [(rank, reading) for rank, (reading, _) in enumerate(by_rank) if reading]
        if not found:
            continue
        rank, worst = max(found, key=lambda entry: entry[1].excess)
        if worst.excess > worst_excess:
            worst_excess = worst.excess
            error, allowance = (
                value if math.isfinite(value) else None for value in (worst.error, worst.allowance)
            )
            accuracy.worst = Worst(
                worst.tensor, each.arm, rank, worst.measure, error, allowance, each.against
            )
        if worst.excess > 1:
            return each, set().union(*(failed for _, failed in by_rank))
    return None


def names_of(readings: Iterable[Reading]) -> set[str]:
    return {reading.tensor for reading in readings}


def describe(readings: Iterable[Reading]) -> str:
    """Such as "the loss, 21 gradient(s) and 21 update(s)"."""
    kinds = Counter(map(kind_of, names_of(readings)))
    parts = ["the loss"] * kinds["loss"] + [
        f"{kinds[kind]} {noun}" for kind, noun in _NOUNS.items() if kinds[kind]
    ]
    parts += ["the global norm before and after clipping"] * bool(kinds["norm"])
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing"
