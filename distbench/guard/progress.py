"""Progress as whole lines on stderr, which read the same in a terminal and in a batch log."""

import sys
import threading
import time
from contextlib import suppress

from distbench.common.secrets import redact
from distbench.views.table import plain

_HEARTBEAT_S = 30.0
_LEAST_GAP_S = 5.0


def say(text: object) -> None:
    with suppress(OSError):  # a closed terminal or a full log is no reason to lose a run
        print(plain(redact(str(text))), file=sys.stderr, flush=True)


def complain(problem: object) -> None:
    say(f"distbench: {problem}")


class Progress:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._phase = ""
        self._start = self._last_line = time.monotonic()
        self._closed = threading.Event()
        if speaks:
            threading.Thread(target=self._keep_talking, daemon=True).start()

    def phase(self, name: str) -> None:
        self._phase = name
        self._say(name)

    def count(self, done: int, total: int | None = None) -> None:
        if done != total and time.monotonic() - self._last_line > _LEAST_GAP_S:
            self._say(f"{self._phase}: {done}" + (f"/{total}" if total else ""))

    def close(self) -> None:
        self._closed.set()

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        if self._speaks:
            say(f"[distbench {self._last_line - self._start:4.0f} s] {text}")

    def _keep_talking(self) -> None:
        while not self._closed.wait(self._last_line + _HEARTBEAT_S - time.monotonic()):
            if time.monotonic() - self._last_line >= _HEARTBEAT_S:
                self._say(f"still {self._phase}")
