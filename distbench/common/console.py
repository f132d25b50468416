"""Everything that writes to a terminal. Users' text reaches it without escapes or markup."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distbench.common.secrets import redact
from distbench.errors import BadInput

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_LOG_WIDTH = 110


def plain(text: object, style: str = "") -> Text:
    """Users' text, with neither markup nor terminal escapes."""
    return Text(_CONTROL_CHARACTERS.sub(" ", str(text)), style=style)


def make_console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_LOG_WIDTH)


def make_table(compact: bool = True) -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=compact)


def say(text: object) -> None:
    """Writes a line to stderr, without secrets."""
    with suppress(OSError):  # a closed terminal or a full log is no reason to lose a run
        print(plain(redact(str(text))), file=sys.stderr, flush=True)


def complain(problem: object) -> None:
    say(f"distbench: {problem}")


def one_line(text: object, most: int = 300) -> str:
    line = " ".join(plain(text).plain.split())
    return line if len(line) <= most else f"{line[:most]}..."


def print_lines(lines: Iterable[str]) -> None:
    """Writes to stdout. Users' text can neither start a line of its own nor send the terminal an escape."""
    text = plain("\n".join(line.replace("\n", " ") for line in lines)).plain
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class _Output:
    """Stands in for stdout. After a write has failed, it discards the rest."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            self.error = error
            # Python flushes again at exit, and child processes inherit the descriptor.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def guarding_stdout() -> Iterator[None]:
    """Lets a command finish if its output cannot be written, and only then raises BadInput.

    A closed pipe is no error: `| head` has seen enough, and the command's exit code stands.
    """
    with open(os.devnull, "w") as nowhere, redirect_stdout(output := _Output(sys.stdout or nowhere)):
        try:
            yield
        finally:
            output.flush()
    if output.error and not isinstance(output.error, BrokenPipeError):
        raise BadInput(f"cannot write to standard output: {output.error.strerror}")
