"""Everything that writes to a terminal. Users' text reaches it without escapes or markup."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distbench.common.secrets import redact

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
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # `| head` has seen enough. The verdict stands, and Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
