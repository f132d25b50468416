"""How a benchmark tells whoever runs it where it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from distbench.results.record import Result, Status


class Progress(Protocol):
    """Hears of each milestone. A class that inherits from it and adds nothing stays silent."""

    def phase(self, name: str, on_error: Status = "eager_fail_to_run") -> None:
        """A phase begins, in which an error means that status."""

    def step(self, arm: str) -> None:
        """A step of this arm begins."""

    def count(self, done: int, total: int) -> None:
        """That many steps have been timed."""

    def saw_written_view(self, unit: str) -> None:
        """The model overwrote a view that this FSDP unit returned."""


class Run(Progress, Protocol):
    """Adds what benchmark.py alone may touch."""

    result: Result
    folder: Path
    phase_name: str
    summarise: Callable[[], None]  # called each time before the result is stored
