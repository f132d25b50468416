"""Splits nested arguments or outputs, KV caches included, into tensors and all the rest."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """Where a tensor stood."""

    index: int


@dataclass(frozen=True)
class Node:
    kind: type
    keys: tuple[Hashable, ...] | None  # None for a list or tuple
    children: tuple[Any, ...]


def _is_cache(value: object) -> bool:
    return type(value).__module__.startswith("transformers.") and "Cache" in str(type(value).__mro__)


def flatten(value: Any) -> tuple[list[Tensor], Any]:
    """The tensors, and an outline that compares equal for calls that differ only in their tensors."""
    tensors: list[Tensor] = []

    def outline(item: Any) -> Any:
        if isinstance(item, Tensor):
            tensors.append(item)
            return Slot(len(tensors) - 1)
        if type(item) in (list, tuple):
            return Node(type(item), None, tuple(map(outline, item)))
        if isinstance(item, dict) or _is_cache(item):
            entries = item if isinstance(item, dict) else vars(item)
            return Node(type(item), tuple(entries), tuple(map(outline, entries.values())))
        return item

    return tensors, outline(value)


def unflatten(tensors: Sequence[Tensor], outline: Any) -> Any:
    if isinstance(outline, Slot):
        return tensors[outline.index]
    if not isinstance(outline, Node):
        return outline
    children = [unflatten(tensors, child) for child in outline.children]
    if outline.keys is None:
        return outline.kind(children)
    entries: dict[Any, Any] = dict(zip(outline.keys, children, strict=True))
    if outline.kind is dict:
        return entries
    if issubclass(outline.kind, dict):  # a ModelOutput
        return outline.kind(**entries)
    rebuilt: Any = object.__new__(outline.kind)
    vars(rebuilt).update(entries)
    return rebuilt
