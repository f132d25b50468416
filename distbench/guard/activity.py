"""Tells a rank that is slow from one that is stuck, from another thread of the same process.

Using the CPU proves nothing, since an endless loop and a wait for NCCL both spin. Work also moves.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass

import psutil

from distbench.common.processes import descendants

_BUSY_SHARE = 0.02  # of one core; low, since a crowded machine gives a busy process little
_BUSY_BYTES_PER_S = 500_000
# The tuned recipe's collectives in shared memory wait in its window, in place of torch's.
_TORCH = (f"{os.sep}torch{os.sep}", os.path.join("distbench", "recipe", "window.py"))
_MOST_FRAMES = 200
_TIGHT_LOOP_PLACES = 4

Place = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Glimpse:
    time: float
    stack: traceback.StackSummary  # of the main thread, innermost call last
    cpu_s: float
    children_cpu_s: float
    transferred_bytes: int

    @property
    def in_torch(self) -> bool:
        return bool(self.stack) and any(place in self.stack[-1].filename for place in _TORCH)

    @property
    def place(self) -> Place:
        """Without line numbers, which change inside an endless loop."""
        return tuple((frame.filename, frame.name) for frame in self.stack)


def glimpse(ignored_child: int | None) -> Glimpse:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.extract_stack(frame, _MOST_FRAMES)
    process = psutil.Process()
    own = process.cpu_times()
    children_s = own.children_user + own.children_system
    ignored = {ignored_child}
    with suppress(psutil.Error):  # wandb's client goes on sampling the machine while a rank is stuck
        ignored |= {child.pid for child in descendants(ignored_child)} if ignored_child else set()
    for child in descendants():
        with suppress(psutil.Error):
            children_s += 0 if child.pid in ignored else sum(child.cpu_times()[:4])
    transferred = 0
    with suppress(psutil.Error, AttributeError):  # only Linux counts them
        transferred = process.io_counters().write_chars + process.io_counters().read_bytes
    return Glimpse(time.monotonic(), stack, time.process_time() - time.thread_time(), children_s, transferred)


def is_working(before: Glimpse, after: Glimpse, visited: set[Place], computes_on_cpu: bool) -> bool:
    """`visited` holds the places of the earlier glimpses since the last milestone."""
    seconds = after.time - before.time
    busy = after.cpu_s - before.cpu_s > _BUSY_SHARE * seconds
    moved = after.place not in visited or (after.place != before.place and len(visited) > _TIGHT_LOOP_PLACES)
    return (
        (busy and moved)
        or (busy and computes_on_cpu and after.in_torch)  # one long kernel, or backward: gloo waits asleep
        or after.children_cpu_s - before.children_cpu_s > _BUSY_SHARE * seconds  # a C++ or Triton compiler
        or after.transferred_bytes - before.transferred_bytes > _BUSY_BYTES_PER_S * seconds  # weights
    )
