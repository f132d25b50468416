"""How much memory is free, and giving it back."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_keeping: list[None] = []  # an entry while freed memory is kept


def release_memory(device: torch.device) -> None:
    gc.collect()  # FSDP's hooks form cycles, so a dropped model stays until then
    if device.type == "cuda":
        torch.cuda.empty_cache()


def alloc_retries(device: torch.device) -> int | None:
    """How often the allocator has had to free its cache and try again. None where there is no such cache."""
    if device.type in ("cpu", "mps"):
        return None
    return torch.accelerator.memory_stats().get("num_alloc_retries", 0)


@contextmanager
def collecting_only_what_is_new() -> Iterator[None]:
    """A collection otherwise walks through all that the libraries and the compiler hold."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def trim_heap() -> None:
    """glibc keeps freed tensors of up to 32 MiB resident, and building a model frees many."""
    if has_glibc() and not _keeping:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the kernel, and each step then pays a page fault for each 4 KiB."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    _keeping.append(None)
    try:
        yield
    finally:
        _keeping.pop()
        # These calls have stopped glibc from raising its thresholds, so they are set to where it ends up.
        mallopt(_M_MMAP_MAX, 65536)
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        trim_heap()


def free_host_memory() -> int:
    """What the machine has available, or less under the memory limit of a container or a SLURM job."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> list[int]:
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    room = []
    for _, controllers, path in memberships:
        if controllers not in ("", "memory"):  # version 2 names none
            continue
        limit_file, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / ancestor for ancestor in (group, *group.parents)):
            try:
                # Page cache counts as free: the kernel drops it before it kills.
                usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room.append(int((folder / limit_file).read_text()) - int(usage[used]))
            except (OSError, ValueError, KeyError):
                continue  # no limit at this level
    return room
