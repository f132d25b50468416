"""How the recorder tells of what went wrong in it."""

from distbench.common.console import complain
from distbench.errors import first_line


class Uncounted(Exception):
    """A figure cannot be had of this job. The message says why."""


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, Uncounted) else f"{type(error).__name__}: {first_line(error)}"


def tell_fault(what: str, error: Exception) -> None:
    complain(f"the recorder {what} ({cause_of(error)}); the training goes on")
