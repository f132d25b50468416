"""Brings the ranks' reports to rank 0 through the store of the process group.

A collective would hang the job if one rank recorded less than another. No call here waits for a peer.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch.distributed as dist

from distbench.recording.tape import COLUMNS
from distbench.results.record import Failure, Status


@dataclass
class Report:
    """All that one rank knows so far."""

    place: list[Any] | None = None
    structure: str | None = None
    local_parameters: int = 0
    peak_rate: float | None = None
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    totals: list[float] = field(default_factory=lambda: [0.0] * len(COLUMNS))
    shape: list[int] = field(default_factory=lambda: [0, 0, 0])
    fault: str | None = None  # of its recorder
    is_last: bool = False
    samples: np.ndarray = field(default_factory=lambda: np.empty((0, len(COLUMNS))))

    def total(self, column: str) -> float | None:
        value = self.totals[COLUMNS.index(column)]
        return None if math.isnan(value) else value


class Exchange:
    def __init__(self, number: int, rank: int, world_size: int) -> None:
        """`number` tells apart the recordings of one job."""
        self.rank, self.world_size, self._prefix = rank, world_size, f"distbench/record/{number}"
        self._shared: Any = None
        self._store: Any = None
        self._seen: set[int] = set()

    def find_store(self) -> None:
        """The job may start its process group late, and destroy it early."""
        if self._shared is None and self.world_size > 1 and dist.is_initialized():
            self._shared = dist.distributed_c10d._get_default_store()

    def _open(self) -> bool:
        if self._store is None and self._shared is not None:
            # A connection of its own, so that neither this thread nor the job's waits for the other.
            self._store = dist.PrefixStore(self._prefix, self._shared.clone())
        return self._store is not None

    def post(self, report: Report) -> None:
        if self._open():
            fields = asdict(replace(report, samples=None))  # type: ignore[arg-type]
            self._store.set(str(self.rank), json.dumps(fields).encode() + b"\0" + report.samples.tobytes())

    def collect(self) -> dict[int, Report]:
        """Of the other ranks that have posted one."""
        if not self._open():
            return {}
        others = range(1, self.world_size)
        self._seen |= {rank for rank in others if rank not in self._seen and self._store.check([str(rank)])}
        ranks = sorted(self._seen)
        posted = self._store.multi_get([str(rank) for rank in ranks]) if ranks else []
        return dict(zip(ranks, map(_read, posted), strict=True))

    def post_failure(self, status: Status, failure: Failure) -> None:
        """The first one stands, since the others follow from it."""
        if self._open():
            self._store.compare_set("failure", "", json.dumps([status, asdict(failure)]))

    def failure(self) -> tuple[Status, Failure] | None:
        if not self.has("failure"):
            return None
        status, fields = json.loads(self._store.get("failure"))
        return status, Failure(**fields)

    def mark(self, key: str) -> None:
        if self._open():
            self._store.set(key, "")

    def has(self, key: str) -> bool:
        return self._open() and self._store.check([key])


def _read(posted: bytes) -> Report:
    text, _, samples = posted.partition(b"\0")
    return Report(**json.loads(text) | {"samples": np.frombuffer(samples).reshape(-1, len(COLUMNS))})
