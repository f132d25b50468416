"""`record`: what a user's loop sees. No fault behind it reaches that loop."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torch import nn

from distbench.errors import BadInput
from distbench.recording.faults import tell_fault
from distbench.recording.label import first_config
from distbench.recording.session import Session

WARMUP = 2


def record(
    model: nn.Module, *keys: str, output_dir: str | os.PathLike[str] | None = None, warmup: int = WARMUP
) -> "Recorder":
    """Measures the steps of a training loop into a result.json. Use it in a `with`, on every rank.

    `model` is what the loop calls, with all its wrappers. `keys` may name it as a benchmark does, and set
    `peak_tflops` and `wandb.*`. The first `warmup` steps are looked at, and not timed.
    """
    return Recorder(model, *keys, output_dir=output_dir, warmup=warmup)


def check_warmup(warmup: object) -> None:
    if not isinstance(warmup, int) or warmup < 1:
        raise BadInput(f"warmup={warmup!r:.80}: it must be 1 or more, since the first step is not timed")


class Recorder:
    """What `record` returns."""

    def __init__(
        self,
        model: nn.Module,
        *keys: str,
        output_dir: str | os.PathLike[str] | None = None,
        warmup: int = WARMUP,
    ) -> None:
        check_warmup(warmup)
        config = first_config(keys, model) | {"warmup": warmup}
        folder = None if output_dir is None else os.fspath(output_dir)
        self._open: Callable[[], Session] | None = partial(Session, model, config, keys, folder)
        self._session: Session | None = None
        self._folder: Path | None = None
        self._works = False

    @property
    def output_dir(self) -> Path | None:
        """Where result.json lies. It is None on any other rank than 0, and before the `with`."""
        return self._session.keeper.folder if self._session else self._folder

    def __enter__(self) -> Self:
        if self._open is None:
            raise BadInput("a recorder serves one `with`; call distbench.record again")
        make, self._open = self._open, None  # so that it does not keep the model alive
        try:
            session = make()
            session.start()
            self._session, self._works = session, True
        except Exception as error:
            tell_fault("cannot start", error)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        session, self._folder, self._session, self._works = self._session, self.output_dir, None, False
        try:
            if session:
                session.close(error)
        except Exception as fault:
            tell_fault("could not finish", fault)

    def step(self, batch: Any = None) -> AbstractContextManager[None]:
        """Goes around one whole step, with its update. `batch` is this rank's, or a list of micro-batches."""
        return _Step(self, batch)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Goes around what happens between two steps and is no waiting for data, such as evaluating."""
        try:
            yield
        finally:
            self._call(Session.skip_gap)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._works and self._session:
            try:
                method(self._session, *arguments)
            except Exception as error:
                self._works = False
                with suppress(Exception):
                    self._session.give_up(error)


class _Step:
    def __init__(self, recorder: Recorder, batch: Any) -> None:
        self._call, self._batch = recorder._call, batch

    def __enter__(self) -> None:
        self._call(Session.begin)
        self._call(Session.add, self._batch)
        self._batch = None

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._call(Session.end if kind is None else Session.drop)
