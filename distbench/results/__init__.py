"""The record of a run, its storage, and sets of results. Nothing here imports torch."""

from distbench.results.record import Result
from distbench.results.store import load_result

__all__ = ["Result", "load_result"]
