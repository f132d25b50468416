"""Signals, clocks and process trees, for those who wait on other processes."""

import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_TICK_S = 2.0
_MOST_OPEN_FILES = 2**16  # a hard limit may be a billion, and some programs close every number up to it


def ending_signals() -> list[signal.Signals]:
    """SIGHUP is left out under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def on_ending_signals(handle: Callable[[int], object]) -> None:
    for number in ending_signals():
        signal.signal(number, lambda received, _frame: handle(received))


class Stopwatch:
    """Must be read often. It skips long gaps, so a job that was suspended whole is not thought hung."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._read = 0.0, time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read, _LONGEST_TICK_S)
        self._read = now
        return self._seconds


def adopt_orphans() -> None:
    """Keeps descendants findable when their parent dies. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int | None = None) -> list[psutil.Process]:
    return psutil.Process(pid).children(recursive=True)


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def raise_open_file_limit() -> int:
    """Returns the new limit. A large job's sockets pass the usual one of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_each(processes: int) -> int:
    """An equal share of the cores, unless the user chose one."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    # Physical cores, since matrix products gain nothing from a core's second thread.
    cores = min(usable_cpus(), psutil.cpu_count(logical=False) or usable_cpus())
    return max(1, int(chosen) if chosen.isdecimal() else cores // processes)


def share_cores(processes: int) -> None:
    """For the processes that will start here."""
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_each(processes)))
