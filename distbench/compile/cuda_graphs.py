"""Counts what inductor does with CUDA graphs. Its private APIs for them are here alone.

It records a graph again whenever an address has moved, as those of FSDP's gathered parameters may, and
leaves out a graph that it cannot record. Neither raises an error.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters

from distbench.errors import first_line
from distbench.results.record import CudaGraphs

_METHODS = {"run_eager": "warm_ups", "record_function": "recordings", "execute_node": "replays"}
_SKIP_LOGS = ("cudagraphs", "perf_hints")  # which of them takes the message depends on the release


@dataclass
class GraphCounts:
    runs: Counter[str] = field(default_factory=Counter)  # by the values of _METHODS
    skip_reasons: Counter[str] = field(default_factory=Counter)

    @property
    def captures(self) -> int:
        """The slow runs on the way to a replay: a function's first, and each recording."""
        return self.runs["warm_ups"] + self.runs["recordings"]

    @property
    def replays(self) -> int:
        return self.runs["replays"]

    def observe(self, replays: int) -> CudaGraphs:
        skips = counters["inductor"]["cudagraph_skips"]
        return CudaGraphs(self.runs["recordings"], replays, skips, dict(self.skip_reasons))


@contextmanager
def counting(counts: GraphCounts) -> Iterator[None]:
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def counted(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            counts.runs[kind] += 1
            return method(*args, **kwargs)

        return run

    def note_skip(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()).startswith("skipping cudagraph"):
            counts.skip_reasons[first_line(Exception(message)).partition(" due to ")[2] or message] += 1
        return True

    with ExitStack() as stack:
        for name, kind in _METHODS.items():
            method = getattr(CUDAGraphTreeManager, name)
            stack.enter_context(mock.patch.object(CUDAGraphTreeManager, name, counted(method, kind)))
        for name in _SKIP_LOGS:
            log = torch._logging.getArtifactLogger("torch._inductor.cudagraph_utils", name)
            log.addFilter(note_skip)
            stack.callback(log.removeFilter, note_skip)
        yield
