"""The errors that distbench raises on purpose, and its exit codes."""

import difflib
from collections.abc import Iterable

EXIT_GOOD, EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INCONCLUSIVE = 0, 1, 2, 3
FIND_UNUSED = "parallel.find_unused_parameters=true"
UNUSED_UNDER_DDP = (
    f"a step left some parameters without a gradient, and DDP waits for all of them; use {FIND_UNUSED}"
)


class BadInput(Exception):
    """The request cannot work. The message is shown as it is, without a traceback."""


class InvalidRun(Exception):
    """The run is not what its label says, so its figures must not be used."""


class ModelFault(Exception):
    """The model does something that cannot work as it is run. The message says what, and what helps."""


def unknown(what: str, name: str, candidates: Iterable[str], most: int = 50) -> BadInput:
    """The error for a name that is not among `candidates`, with the nearest one and the rest."""
    names = sorted(set(candidates))
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    if len(names) > most:
        names = [*difflib.get_close_matches(name, names, n=10, cutoff=0), "..."]
    return BadInput(f"unknown {what} {name!r}.{hint} Choose from: {', '.join(names)}")


def missing_extra(setting: str, package: str, extra: str) -> BadInput:
    return BadInput(
        f"{setting} needs {package}. In the clone, run: pip install '.[{extra}]' (or: pip install {package})"
    )


def first_line(error: BaseException, most: int = 300) -> str:
    """The start of another library's message, which may run to pages."""
    lines = str(error).strip().splitlines()
    return lines[0][:most] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # By name and text, since the CPU allocator raises a plain RuntimeError and this module avoids torch.
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "std::bad_alloc")
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(sign in str(error).lower() for sign in signs)
    )
