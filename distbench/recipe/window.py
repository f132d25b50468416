"""A window of shared memory for the CPU ranks of one host, and a barrier that suits its short rounds."""

import os
import shutil
import tempfile
from dataclasses import dataclass

import torch
from torch import Tensor

from distbench.errors import BadInput
from distbench.runtime.ranks import Ranks

FOLDER = "/dev/shm"
MOST_RANKS = 16  # beyond, a round would carry too little
_BYTES_A_RANK, _MOST_BYTES = 2**20, 8 * 2**20  # data passes through in rounds, and stays in the cache
_ALIGNMENT = 64


def window_bytes(world_size: int) -> int:
    return min(_MOST_BYTES, _BYTES_A_RANK * world_size)


@dataclass
class Window:
    """Two halves take turns, so one barrier a round keeps writers from overtaking readers."""

    memory: Tensor
    pipes: list[int]  # to each rank
    rank: int
    rounds: int = 0

    @property
    def size(self) -> int:
        return len(self.pipes)

    @property
    def peers(self) -> list[int]:
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def capacity(self, dtype: torch.dtype, slots: int) -> int:
        return len(self.memory) // 2 // slots // _ALIGNMENT * _ALIGNMENT // dtype.itemsize

    def next_slots(self, dtype: torch.dtype, *shape: int) -> Tensor:
        self.rounds += 1
        return self.memory.view(2, -1)[self.rounds % 2].view(dtype)[: torch.Size(shape).numel()].view(shape)

    def barrier(self) -> None:
        """gloo's takes half a millisecond, since it passes through threads that have no core of their own.

        A byte may be of a peer's next round. That peer has then seen all ranks arrive, so it counts as well.
        """
        for peer in self.peers:
            os.write(self.pipes[peer], b"\0")
        missing = self.size - 1
        while missing:
            missing -= len(os.read(self.pipes[self.rank], missing))

    def close(self) -> None:
        for pipe in self.pipes:
            os.close(pipe)


def open_window(ranks: Ranks) -> Window:
    """All ranks call it."""
    folder, window, problem, size = None, None, None, window_bytes(ranks.world_size)
    try:
        if ranks.rank == 0:
            folder = tempfile.mkdtemp(prefix="distbench-", dir=FOLDER)
            with open(f"{folder}/memory", "wb") as stream:
                stream.write(bytes(size))  # a full file system must fail here, not by SIGBUS later
            for rank in range(ranks.world_size):
                os.mkfifo(f"{folder}/{rank}")
    except OSError as error:
        problem = error.strerror
    folder, problem = ranks.gather((folder, problem))[0]
    if folder and not problem:
        try:
            pipes = [os.open(f"{folder}/{rank}", os.O_RDWR) for rank in range(ranks.world_size)]
            memory = torch.from_file(f"{folder}/memory", shared=True, size=size, dtype=torch.uint8)
            window = Window(memory, pipes, ranks.rank)
        except OSError as error:
            problem = "the ranks do not share it" if isinstance(error, FileNotFoundError) else error.strerror
    problems = set(ranks.gather(problem)) - {None}
    if folder and ranks.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)  # what is open stays, and nothing outlives the run
    if problems or window is None:
        raise BadInput(f"cannot use {FOLDER}: {problems.pop()}; set tuned.shared_memory=false")
    return window
