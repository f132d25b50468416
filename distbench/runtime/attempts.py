"""Work that may fail without costing the measurement. All ranks agree on whether it did."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from distbench.errors import first_line, is_out_of_memory
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import release_memory

T = TypeVar("T")
PEER_WAIT_S = 10.0


@dataclass
class Setback(Exception):
    """Raised on every rank when the work failed on any."""

    out_of_memory: bool
    cause: str

    def __str__(self) -> str:
        return "memory ran out" if self.out_of_memory else self.cause


class Stranded(Exception):
    """The work failed on this rank, and its peers wait for it inside a collective. Only ending frees them."""


def attempt(
    work: Callable[[], T],
    ranks: Ranks,
    communicates: bool = False,
    tolerated: Callable[[Exception], bool] = lambda error: True,
) -> T:
    """Runs `work` on every rank, and returns its value. A tolerated error becomes a Setback."""
    setback = None
    try:
        value = work()
        ranks.synchronize()
    except Exception as error:
        if not tolerated(error):
            raise
        setback = Setback(is_out_of_memory(error), f"{type(error).__name__}: {first_line(error)}")
        if communicates and not _peers_arrive(ranks, PEER_WAIT_S):
            raise Stranded(f"{setback} on rank {ranks.rank} alone") from error
    else:
        if communicates:
            _peers_arrive(ranks, None)
    # As plain values, and outside the handler, whose traceback holds all that the work held.
    outcomes = [
        Setback(*each) for each in ranks.gather(setback and (setback.out_of_memory, setback.cause)) if each
    ]
    if not outcomes:
        return value
    value = None  # type: ignore[assignment]
    release_memory(ranks.device)
    raise max(outcomes, key=lambda outcome: outcome.out_of_memory)


def _peers_arrive(ranks: Ranks, limit_s: float | None) -> bool:
    if ranks.world_size == 1:
        return True
    meeting = dist.all_reduce(torch.zeros(1), group=ranks.control, async_op=True)
    if limit_s is None:
        return meeting.wait()
    try:
        return meeting.wait(timedelta(seconds=limit_s))
    except RuntimeError:
        return False
