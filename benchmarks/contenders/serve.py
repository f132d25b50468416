"""A contender's side of benchmarks/contest.py. It imports nothing of distbench, since peers use it too."""

import os
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any, NoReturn

import torch.distributed as dist


def timed(step: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds on the wall, and of this process's threads on a processor."""
    dist.barrier()
    start, used = time.perf_counter(), time.process_time()
    step()
    return 1000 * (time.perf_counter() - start), 1000 * (time.process_time() - used)


def serve(requests: dict[str, Callable[[], Any]]) -> NoReturn:
    """Answers each request by name, and sleeps in between."""
    with Client(os.environ["CONTEST_SOCKET"]) as connection:
        while True:
            try:
                name = connection.recv()
            except EOFError:
                os._exit(0)
            connection.send(requests[name]())
