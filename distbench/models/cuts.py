"""Which part of a parameter a rank keeps under tensor or expert parallelism, before FSDP shards that part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_CUTS = "_distbench_cuts"


@dataclass(frozen=True)
class Cut:
    axis: str
    dim: int
    size: int  # of the whole dimension
    pieces: int
    index: int  # of this rank's piece
    fused: int = 1  # the dimension holds that many matrices, such as query, key and value, each cut alike

    def spans(self) -> list[tuple[int, int]]:
        """The start and length of each run that this rank keeps. The first pieces take the remainder."""
        each = self.size // self.fused
        length, remainder = divmod(each, self.pieces)
        start = self.index * length + min(self.index, remainder)
        return [(part * each + start, length + (self.index < remainder)) for part in range(self.fused)]

    def positions(self, device: torch.device | None = None) -> Tensor:
        return torch.cat(
            [torch.arange(start, start + length, device=device) for start, length in self.spans()]
        )


Cuts = Mapping[str, tuple[Cut, ...]]  # by each name of a parameter


def add_cut(owner: nn.Module, attribute: str, cut: Cut) -> None:
    """Marks a parameter that has no values yet. The mark stays on its module, where FSDP leaves it alone."""
    marks = vars(owner).setdefault(_CUTS, {})
    marks[attribute] = (*marks.get(attribute, ()), cut)


def own_cuts(owner: nn.Module) -> Cuts:
    return vars(owner).get(_CUTS, {})


def cuts_of(model: nn.Module) -> Cuts:
    return {
        f"{path}.{attribute}".lstrip("."): cuts
        for path, part in model.named_modules(remove_duplicate=False)
        for attribute, cuts in own_cuts(part).items()
    }


def cut_by(axis: str, cuts: Cuts) -> set[str]:
    return {name for name, own in cuts.items() if any(cut.axis == axis for cut in own)}


def take(whole: Tensor, cuts: Sequence[Cut]) -> Tensor:
    """This rank's part, as a copy that does not keep the whole alive."""
    for cut in cuts:
        whole = torch.cat([whole.narrow(cut.dim, *span) for span in cut.spans()], cut.dim)
    return whole


def part_shape(shape: Sequence[int], cuts: Sequence[Cut]) -> torch.Size:
    kept = {cut.dim: sum(length for _, length in cut.spans()) for cut in cuts}
    return torch.Size(kept.get(dim, size) for dim, size in enumerate(shape))


def whole_positions(own: Tensor, shape: Sequence[int], cuts: Sequence[Cut]) -> Tensor:
    """Where elements of the flattened part lie in the flattened whole, which has that shape."""
    kept = {cut.dim: cut.positions(own.device) for cut in cuts}
    found, stride = torch.zeros_like(own), 1
    for dim in reversed(range(len(shape))):
        size = len(kept[dim]) if dim in kept else shape[dim]
        own, along = divide(own, size)
        found += (kept[dim][along] if dim in kept else along) * stride
        stride *= shape[dim]
    return found


def divide(numbers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """`divmod`, with one division."""
    quotients = numbers // divisor
    return quotients, numbers - quotients * divisor


def read_through(owner: nn.Module, attribute: str, change: Callable[..., Tensor], *arguments: Any) -> None:
    """Makes the module's code see change(parameter, *arguments), as torch's parametrize does.

    The parameter keeps its name, and alike modules keep one class, so that they share a compiled graph.
    """
    owner.__class__ = _reading_through(type(owner), attribute, change, arguments)  # type: ignore[arg-type]


@cache
def _reading_through(
    kind: type, attribute: str, change: Callable[..., Tensor], arguments: tuple[Any, ...]
) -> type:
    def read(self: nn.Module) -> Tensor:
        held = self._parameters[attribute]
        return held if isinstance(held, DTensor) else change(held, *arguments)  # FSDP looks at its shards

    return type(kind.__name__, (kind,), {attribute: property(read), "__module__": kind.__module__})
