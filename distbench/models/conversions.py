"""Says which stored tensors make each of a model's own, by the rules with which transformers loads them.

Those rules rename keys and stack experts. transformers applies them to a whole model at once, and here they
make one tensor at a time, or only some of its rows.
"""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from distbench.models.stored import DTYPES, StoredTensor

PIECE_ELEMENTS = 2**22


@dataclass(frozen=True)
class Source:
    """A tensor of the model that is stored as it is, under whatever key."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # the model's
    parts: dict[str, list[StoredTensor]]

    @property
    def stored(self) -> list[StoredTensor]:
        return [tensor for tensors in self.parts.values() for tensor in tensors]

    def read(self, rows: slice = slice(None)) -> Tensor:
        if not self.shape:
            return self._piece(rows)
        first, end, _ = rows.indices(self.shape[0])
        value = torch.empty(max(end - first, 0), *self.shape[1:], dtype=self.dtype, device="cpu")
        for piece in self.pieces(first, end):
            value[piece.start - first : piece.stop - first] = self._piece(piece)
        return value

    def pieces(self, first: int, end: int) -> list[slice]:
        """Divides the rows, so that no copy in another dtype or layout is large."""
        step = max(PIECE_ELEMENTS // max(math.prod(self.shape[1:]), 1), 1)
        return [slice(start, min(start + step, end)) for start in range(first, end, step)]

    def _piece(self, rows: slice) -> Tensor:
        return self.stored[0].read(rows).to(self.dtype)


@dataclass(frozen=True)
class _Conversion:
    """The stored tensors that one rule turns into one or more of the model's."""

    rule: Any
    key: str  # of the first of those
    model: Any
    parts: dict[str, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))  # by pattern

    def run(self, tensors: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """Empties `tensors`, so that each is freed once it is used."""
        rule = copy.deepcopy(self.rule)
        for pattern in list(tensors):
            rule.collected_tensors[pattern] = tensors.pop(pattern)
        made = rule.convert(self.key, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        def empty(stored: StoredTensor) -> Tensor:
            return torch.empty(stored.shape, device="meta")

        made = self.run({pattern: [*map(empty, tensors)] for pattern, tensors in self.parts.items()})
        return {name: tuple(value.shape) for name, value in made.items()}

    @property
    def stacks_rows(self) -> bool:
        """Whether each row comes from the stored tensors of the same number alone, as an expert does."""
        first, *rest = self.rule.operations
        stacks = type(first) is loading.MergeModulelist and first.dim == 0
        return stacks and all(type(each) is loading.Concatenate and each.dim > 0 for each in rest)


@dataclass(frozen=True)
class _Converted(Source):
    name: str
    conversion: _Conversion

    def read(self, rows: slice = slice(None)) -> Tensor:
        if self.conversion.stacks_rows:
            return super().read(rows)
        whole = self._piece(slice(None))
        return whole[rows] if self.shape else whole

    def _piece(self, rows: slice) -> Tensor:
        # Cast first, as transformers does, since a rule may compute.
        tensors = {
            pattern: [tensor.read(slice(None)).to(self.dtype) for tensor in tensors[rows]]
            for pattern, tensors in self.parts.items()
        }
        return self.conversion.run(tensors)[self.name]


def find_sources(model: Any, stored: dict[str, StoredTensor]) -> dict[str, Source]:
    """By the names of the model's state. The model may be on the meta device, and must stay as it is."""
    assert all(tensor.dtype in DTYPES for tensor in stored.values())
    rules, own, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    sources: dict[str, Source] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 2 comes before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:  # it was saved in the model's own layout
            name, pattern = key, None
        if name not in own:
            continue
        if pattern is None:
            sources.setdefault(name, Source(stored[key].shape, own[name].dtype, {key: [stored[key]]}))
        else:
            conversion = conversions.setdefault(name, _Conversion(rule_of[pattern], name, model))
            conversion.parts[pattern].append(stored[key])
    for conversion in conversions.values():
        for name, shape in conversion.shapes().items():
            if name in own:
                sources[name] = _Converted(shape, own[name].dtype, conversion.parts, name, conversion)
    return sources
