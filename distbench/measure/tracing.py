"""torch's profiler, without its chatter."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.profiler import profile


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """Kineto and the allocator write to the descriptor itself, from every rank."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextmanager
def quiet_profiler(**options: Any) -> Iterator[Any]:
    with _muted_stderr(), profile(**options) as profiler:
        yield profiler
