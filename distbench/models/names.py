"""Patterns for the dotted names of parameters and modules."""

import difflib
import fnmatch
import re
from collections.abc import Iterable

from distbench.errors import BadInput

_MOST_LISTED = 40


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names in which the shell pattern matches one or more whole parts, as `mlp` or `layers.0` may."""
    matches = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*")).match
    return [name for name in names if matches(f".{name}.")]


def plan_pattern(pattern: str) -> re.Pattern[str]:
    """A key of transformers' plans is a whole path, in which * stands for anything but a dot."""
    return re.compile(re.escape(pattern).replace(r"\*", "[^.]*"))


def without_numbers(names: Iterable[str]) -> list[str]:
    """Each name once, with * for the number of a layer."""
    return list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))


def short_names(names: Iterable[str]) -> list[str]:
    """The last part of each name that is no number, once."""
    return list(dict.fromkeys(re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2] for name in names))


def no_match(key: str, pattern: str, what: str, names: list[str]) -> BadInput:
    parts = {part for name in names for part in name.split(".")}
    nearest = difflib.get_close_matches(pattern.strip(".*").rpartition(".")[2], parts - {pattern}, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    listed = without_numbers(names)
    listed[_MOST_LISTED:] = ["..."] * (len(listed) > _MOST_LISTED)
    return BadInput(
        f"{key}: {pattern!r} matches no {what}.{hint} A pattern matches whole parts of a name, and * stands "
        f"for anything. Choose from: {', '.join(listed) or '(none)'}"
    )
