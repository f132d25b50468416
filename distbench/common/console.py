"""What the commands that read results share at the terminal."""

import argparse
import os
import sys
from collections.abc import Iterable
from typing import NoReturn

from distbench.errors import BadInput
from distbench.views.table import plain


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str | None = None) -> None:
        super().__init__(f"distbench {command}", description=description, epilog=epilog, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see {self.prog} --help")


def percentage(text: str) -> float:
    """`5` or `5%` as 0.05."""
    value = float(text.removesuffix("%"))
    if not 0 <= value < 100:
        raise argparse.ArgumentTypeError(f"{text} is not a percentage from 0 to below 100")
    return value / 100


def one_line(text: object, most: int = 300) -> str:
    line = " ".join(plain(text).plain.split())
    return line if len(line) <= most else f"{line[:most]}..."


def print_lines(lines: Iterable[str]) -> None:
    """Users' text can neither start a line of its own nor send the terminal an escape."""
    text = plain("\n".join(line.replace("\n", " ") for line in lines)).plain
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # `| head` has seen enough. The verdict stands, and Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
