"""Takes a file's settings one by one, so that each ends up mapped, listed as idle, or refused."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from distbench.config.command_line import Settings
from distbench.config.schema import Whole
from distbench.errors import BadInput, unknown

MOST_PROCESSES = 2**17


@dataclass
class Reading:
    """What a file means in the keys of a run."""

    settings: Settings = field(default_factory=dict)
    world_size: int | None = None
    nodes: int = 1
    idle: list[str] = field(default_factory=list)  # the settings that have no effect on a benchmark
    remarks: list[str] = field(default_factory=list)  # where the keys are only the nearest thing
    unless_typed: dict[str, str] = field(default_factory=dict)  # refusals, by the key that overrules each


class Section:
    """One level of a file. Its keys may have the `prefix` or not, as accelerate allows."""

    def __init__(self, values: Any, title: str = "", prefix: str = "") -> None:
        if not isinstance(values, dict | None):
            raise BadInput(f"{title} must hold keys and values")
        self._title, self._prefix = title, prefix
        self._spelled = {str(key).removeprefix(prefix): str(key) for key in values or {}}
        self._left = {str(key).removeprefix(prefix): value for key, value in (values or {}).items()}
        self._known: set[str] = set()

    def name(self, key: str) -> str:
        return self._spelled.get(key, self._prefix + key)

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str) -> Any:
        self._known.add(key)
        return self._left.pop(key, None)

    def section(self, key: str, prefix: str = "") -> "Section":
        return Section(self.take(key), key, prefix)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._checked(key, bool, "true or false", default)

    def number(self, key: str, default: int, least: int = 1, most: int = MOST_PROCESSES) -> int:
        value = self._checked(key, Whole, "a whole number", default)
        if not least <= value <= most:
            raise BadInput(f"{self.name(key)} is {value}, and must be from {least} to {most:,}")
        return value

    def amount(self, key: str, default: float) -> float:
        return self._checked(key, float, "a number", default)

    def word(self, key: str, choices: Collection[str], default: str) -> str:
        """In the case of `choices`. YAML reads an unquoted `no` as false."""
        value = self.take(key)
        text = default if value is None else "no" if value is False else str(value).strip()
        if found := next((each for each in choices if each.lower() == text.lower()), None):
            return found
        raise unknown(self.name(key), text[:80], choices)

    def classes(self, key: str) -> list[str]:
        value = self.take(key) or ""
        parts = map(str, value) if isinstance(value, list) else str(value).split(",")
        names = [part.strip() for part in parts if part.strip()]
        for name in names:
            if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
                raise BadInput(f"{self.name(key)} has {name[:80]!r}, which is not the name of a class")
        return names

    def refuse(self, key: str, reason: str) -> None:
        """Unless it is absent, empty or off."""
        if self.peek(key) and str(self.peek(key)).lower() not in ("false", "no", "none"):
            raise BadInput(f"{self.name(key)} cannot be used: {reason}")
        self.take(key)

    def rest(self, idle: Collection[str] | None = None) -> list[str]:
        """The names of what is left. One that is not among `idle` is refused, if those are given."""
        for key in self._left:
            if idle is not None and key not in idle:
                known = [self._prefix + each for each in (*idle, *self._known)]
                where = f"setting in {self._title}" if self._title else "setting"
                raise unknown(where, self.name(key)[:80], known, most=0)
        names = [self.name(key)[:80] for key in self._left]
        self._left.clear()
        return names

    def _checked(self, key: str, kind: Any, wanted: str, default: Any) -> Any:
        value = self.take(key)
        try:
            return default if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise BadInput(f"{self.name(key)} is {value!r:.80}, and must be {wanted}") from None
