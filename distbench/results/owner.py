"""Who writes a record, and whether that process is still there."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from distbench.results.record import Owner

HEARTBEAT_S = 5  # how often a live run touches its record
STALE_S = 300  # generous, since network file systems cache times and the clocks of hosts differ


def this_process() -> Owner:
    return Owner(_machine(), os.getpid(), psutil.Process().create_time(), os.environ.get("SLURM_JOB_ID"))


def local_process(owner: Owner) -> psutil.Process | None:
    """The owner's process, if it runs on this machine."""
    with suppress(psutil.Error, ValueError):
        if owner.machine == _machine():
            process = psutil.Process(owner.pid)
            # A process id is used again in time, so the start must match too.
            if abs(process.create_time() - owner.created) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


def is_abandoned(owner: Owner | None, record: Path) -> bool:
    if owner and owner.machine == _machine():
        return local_process(owner) is None
    try:
        return time.time() - record.stat().st_mtime > STALE_S
    except OSError:
        return True


def _machine() -> str:
    """Containers may share a host name and still number their processes apart."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
