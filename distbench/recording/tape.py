"""One rank's steps: exact totals, and a sample of bounded size that is the same on every rank."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from distbench.recording.work import Work

MOST_SAMPLES = 512
COLUMNS = ("index", "ms", "wait_ms", "rows", "positions", "tokens", "pairs", "others")
_UNKNOWN = (math.nan,) * 5


class Clock:
    """The host's. Any device but a CPU is waited for."""

    def __init__(self, device: torch.device) -> None:
        self._waits = device.type != "cpu"

    def mark(self) -> Any:
        if self._waits:
            torch.accelerator.synchronize()
        return time.perf_counter()

    def has_passed(self, mark: Any) -> bool:
        return True

    def ms(self, start: Any, end: Any) -> float:
        return 1000 * (end - start)


class EventClock(Clock):
    """A GPU's own, so that the host keeps running ahead of it. Between steps it counts only an idle GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def has_passed(self, mark: Any) -> bool:
        return mark.query()

    def ms(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end)


def clock_for(device: torch.device) -> Clock:
    return EventClock(device) if device.type == "cuda" else Clock(device)


def _lot(index: int) -> int:
    """splitmix64. A fixed stride might meet only the steps that log, or none of those that update."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        index = (index ^ index >> shift) * factor % 2**64
    return index ^ index >> 31


@dataclass
class Tape:
    """The training thread writes it, and another reads it. So `totals` is replaced, and never changed."""

    clock: Clock
    totals: tuple[float, ...] = (0.0,) * len(COLUMNS)  # with the number of steps in place of the index
    shape: tuple[int, int, int] = (0, 0, 0)  # the most micro-batches, rows and tokens a row
    _samples: list[tuple[float, ...]] = field(default_factory=list)
    _threshold: int = 2**64
    _pending: deque[tuple[Any, Any, Any, list[Work | None]]] = field(default_factory=deque)

    def add(self, idle_from: Any, start: Any, end: Any, works: list[Work | None]) -> None:
        self._pending.append((idle_from, start, end, works))
        self.settle()

    def settle(self) -> bool:
        """Takes in the steps that the device has finished. Returns whether that was all."""
        while self._pending and self.clock.has_passed(self._pending[0][2]):
            idle_from, start, end, works = self._pending.popleft()
            times = self.clock.ms(start, end), self.clock.ms(idle_from, start)
            self._keep((*times, *self.amounts(works)))
        return not self._pending

    def amounts(self, works: list[Work | None]) -> tuple[float, ...]:
        """The last five columns."""
        rows = positions = tokens = pairs = others = 0
        for work in works:
            if work is None:
                return _UNKNOWN
            real, attended = work.tokens_and_pairs()
            rows, positions, others = (
                rows + work.rows,
                positions + work.rows * work.length,
                others + work.others,
            )
            tokens, pairs = tokens + real, pairs + attended
            self.shape = (
                max(self.shape[0], len(works)),
                max(self.shape[1], work.rows),
                max(self.shape[2], work.length),
            )
        return (rows, positions, tokens, pairs, others) if works else _UNKNOWN

    def _keep(self, figures: tuple[float, ...]) -> None:
        index = int(self.totals[0])
        self.totals = tuple([total + each for total, each in zip(self.totals, (1, *figures), strict=True)])
        if _lot(index) < self._threshold:
            self._samples.append((index, *figures))
        while len(self._samples) > MOST_SAMPLES:
            self._threshold = self._threshold * 3 // 4
            self._samples = [each for each in self._samples if _lot(int(each[0])) < self._threshold]

    def samples(self) -> np.ndarray:
        return np.array(self._samples[:], dtype=np.float64).reshape(-1, len(COLUMNS))
