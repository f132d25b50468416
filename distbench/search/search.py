"""Finds the candidates worth measuring, by their plans."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distbench.config.command_line import Settings
from distbench.errors import BadInput
from distbench.results.plan import Plan
from distbench.search.space import Axis

Position = tuple[int, ...]  # an index on each axis
MOST_PLANNED_WHOLE = 48  # a larger space is climbed instead
NEGLIGIBLE = 0.02  # a difference between two estimates
_BEAM = 2
_LEAST_GAIN = 1.03  # for which a batch is worth enlarging


@dataclass(frozen=True, eq=False)
class Candidate:
    settings: Settings  # those that were searched
    plan: Plan

    @property
    def ranks_a_batch(self) -> int:
        parallel = self.plan.config.get("parallel", {})
        return parallel.get("tensor", 1) * parallel.get("context", 1)

    @property
    def rate(self) -> float:
        """Estimated sequences a second and rank, which every model has, unlike tokens."""
        rows = self.plan.config["batch_size"] * self.plan.config["grad_accum"]
        return 1000 * rows / self.ranks_a_batch / (self.plan.step_ms or math.inf)

    @property
    def merit(self) -> tuple[bool, float]:
        """While nothing fits, less memory is the way up."""
        return self.plan.fits, self.rate if self.plan.fits else -self.plan.peak_memory_bytes


def best_distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Best first. Settings without an effect, such as resharding a model of one unit, give the same plan."""
    distinct: dict[object, Candidate] = {}
    for each in sorted(candidates, key=lambda each: each.merit, reverse=True):
        distinct.setdefault((each.plan.peak_memory_bytes, each.plan.step_ms, each.rate), each)
    return list(distinct.values())


@dataclass
class Search:
    axes: list[Axis]
    plan_of: Callable[[Settings], Plan]
    longest_step_ms: float = math.inf  # a batch is not enlarged beyond it
    map_each: Callable[..., Iterable[Any]] = map  # it may plan several families at once
    start: Position | None = None  # of a climb; by default the first of each axis
    seen: dict[Position, Candidate | BadInput] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    def can_start(self) -> bool:
        return self._at(self.start or (0,) * len(self.axes)) is not None

    def run(self, whole: bool = True) -> list[Candidate]:
        """All that were planned, best first. Raises BadInput if none can work.

        Without `whole`, even a small space is climbed.
        """
        if whole and self.size <= MOST_PLANNED_WHOLE:
            families = itertools.product(*(range(len(axis)) for axis in self.axes[1:]))
            list(self.map_each(self._all_batches, families))
        else:
            self._climb()
        planned = best_distinct(filter(None, map(self._at, sorted(self.seen))))
        if not planned:
            raise next(error for _, error in sorted(self.seen.items()) if isinstance(error, BadInput))
        return planned

    def _at(self, position: Position) -> Candidate | None:
        if position not in self.seen:
            settings = {k: v for axis, i in zip(self.axes, position, strict=True) for k, v in axis[i].items()}
            try:
                self.seen[position] = Candidate(settings, self.plan_of(settings))
            except BadInput as error:
                self.seen[position] = error
        found = self.seen[position]
        return found if isinstance(found, Candidate) else None

    def _best_first(self, positions: Iterable[Position]) -> list[Position]:
        merits = {position: found.merit for position in positions if (found := self._at(position))}
        return sorted(merits, key=merits.__getitem__, reverse=True)

    def _too_large(self, found: Candidate) -> bool:
        return not found.plan.fits or (found.plan.step_ms or 0) > self.longest_step_ms

    def _all_batches(self, family: Position) -> None:
        for batch in range(len(self.axes[0])):
            if (found := self._at((batch, *family))) and self._too_large(found):
                return

    def _settle(self, batch: int, family: Position) -> Position:
        """Moves to the largest batch that fits and still gains."""
        found = self._at((batch, *family))
        while found and self._too_large(found) and batch > 0:
            batch -= 1
            found = self._at((batch, *family))
        while not (found and self._too_large(found)) and batch + 1 < len(self.axes[0]):
            larger = self._at((batch + 1, *family))
            if not larger or self._too_large(larger) or (found and larger.rate < _LEAST_GAIN * found.rate):
                break
            batch, found = batch + 1, larger
        return (batch, *family)

    def _climb(self) -> None:
        """Changes one setting at a time, until the best families have no neighbour left to try."""
        first = self.start or (0,) * len(self.axes)
        start = first[1:]
        settled = {start: self._settle(first[0], start)}
        expanded: set[Position] = set()
        while due := [
            position
            for position in self._best_first(settled.values())[:_BEAM] or [settled[start]]
            if not any(self._alike(position, other) for other in expanded)
        ]:
            expanded.add(due[0])
            batch, *family = due[0]
            changes = [(number, i) for number, axis in enumerate(self.axes[1:]) for i in range(len(axis))]
            others = sorted({_changed(family, *change) for change in changes} - settled.keys())
            settled |= zip(others, self.map_each(partial(self._settle, batch), others), strict=True)
            if (lean := self._make_room(batch + 1, tuple(family), changes)) and lean not in settled:
                settled[lean] = self._settle(batch + 1, lean)

    def _alike(self, one: Position, other: Position) -> bool:
        """Many settings change next to nothing, and wandering among them would take most of the time."""
        first, second = self._at(one), self._at(other)
        if not (first and second):
            return one == other
        if not math.isclose(first.merit[1], second.merit[1], rel_tol=NEGLIGIBLE):
            return False
        # As fast in less memory is a gain, which other settings may turn into speed.
        return first.plan.peak_memory_bytes > (1 - NEGLIGIBLE) * second.plan.peak_memory_bytes

    def _make_room(self, batch: int, family: Position, changes: list[tuple[int, int]]) -> Position | None:
        """A larger batch may take several changes at once. Those that cost least for their bytes go first."""
        base, prices = self.seen.get((batch, *family)), {}
        if not isinstance(base, Candidate) or base.plan.fits:
            return None
        for change in changes:
            found = self.seen.get((batch, *_changed(family, *change)))
            if isinstance(found, Candidate):
                saved = base.plan.peak_memory_bytes - found.plan.peak_memory_bytes
                if saved > 0 and not found.plan.fits:
                    prices[change] = (base.rate - found.rate) / saved
        for change in sorted(prices, key=prices.__getitem__):
            family = _changed(family, *change)
            if (found := self._at((batch, *family))) and found.plan.fits:
                return family
        return None


def _changed(family: Sequence[int], axis: int, index: int) -> Position:
    return (*family[:axis], index, *family[axis + 1 :])
