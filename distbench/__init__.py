"""Benchmarks models under FSDP and torch.compile. docs/results.md lists the public Python names."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Recorder",
    "TrainerCallback",
    "clip_grad_norm",
    "data_rank",
    "optimizer_in_backward",
    "parallelize",
    "record",
]

if TYPE_CHECKING:
    from distbench.api import Recorder, clip_grad_norm, data_rank, optimizer_in_backward, parallelize, record
    from distbench.recording.callback import TrainerCallback
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'distbench' has no attribute {name!r}")
        # The callback is apart, since transformers takes seconds to import.
        module = "recording.callback" if name == "TrainerCallback" else "api"
        return getattr(importlib.import_module(f"distbench.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
