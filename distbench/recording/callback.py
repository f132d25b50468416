"""`TrainerCallback`: `record` for the Trainer of transformers.

A callback is shown no batch, no exception and not the wrapper that shards the model. So this one finds its
Trainer on the stack, and goes around two of its public methods.
"""

import atexit
import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from distbench.recording.faults import tell_fault
from distbench.recording.recorder import WARMUP, Recorder, record
from distbench.recording.session import Session


class TrainerCallback(transformers.TrainerCallback):
    """Measures each `train()` into a result.json. Its arguments are those of `distbench.record`."""

    def __init__(
        self, *keys: str, output_dir: str | os.PathLike[str] | None = None, warmup: int = WARMUP
    ) -> None:
        record(nn.Module(), *keys, output_dir=output_dir, warmup=warmup)  # refuses bad input now
        self._keys, self._output_dir, self._warmup = keys, output_dir, warmup
        self._recorder: Recorder | None = None
        self._restore: Callable[[], object] | None = None

    @property
    def output_dir(self) -> Path | None:
        """Where result.json lies. It is None on any other rank than 0, and before the training."""
        return self._recorder.output_dir if self._recorder else None

    def on_init_end(self, *_: Any, **__: Any) -> None:
        if trainer := _calling_trainer():
            train = trainer.train

            @wraps(train)
            def recorded_train(*args: Any, **kwargs: Any) -> Any:
                try:
                    return train(*args, **kwargs)
                except BaseException as error:
                    self._close(error)
                    raise

            trainer.train = recorded_train

    def on_train_begin(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._close(RuntimeError("the Trainer began anew before this training had ended"))
        try:
            trainer = _calling_trainer()
            wrapped = trainer.model_wrapped if trainer else model
            self._recorder = record(wrapped, *self._keys, output_dir=self._output_dir, warmup=self._warmup)
            self._restore = self._watch_steps(trainer) if trainer else lambda: None
            self._recorder.__enter__()
            atexit.register(self._close_at_exit)
        except Exception as error:
            tell_fault("cannot start", error)

    def _watch_steps(self, trainer: Any) -> Callable[[], object]:
        step, own = trainer.training_step, vars(trainer).get("training_step")

        @wraps(step)
        def recorded_step(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self._call(Session.add, inputs)
            try:
                return step(model, inputs, *args, **kwargs)
            except BaseException as error:  # for a callback that was added late, and has missed `train`
                self._close(error)
                raise

        trainer.training_step = recorded_step
        return lambda: (
            setattr(trainer, "training_step", own) if own else vars(trainer).pop("training_step", None)
        )

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._call(Session.begin)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._call(Session.end)

    def on_log(self, *_: Any, **__: Any) -> None:
        self._call(Session.skip_gap)

    on_evaluate = on_save = on_log  # none of which is waiting for data

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close(None)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._recorder:
            self._recorder._call(method, *arguments)

    def _close_at_exit(self) -> None:
        self._close(getattr(sys, "last_value", None) or SystemExit("before the training had ended"))

    def _close(self, error: BaseException | None) -> None:
        restore, self._restore = self._restore, None
        if restore and self._recorder:
            atexit.unregister(self._close_at_exit)
            restore()
            self._recorder.__exit__(None, error, None)


def _calling_trainer() -> Any:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
