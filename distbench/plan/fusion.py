"""The element-wise work that is left if all operators between two products become one kernel."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    """What an operator touches of one storage, in bytes."""

    storage: int
    start: int
    size: int
    whole: int


class Fusion:
    """A fused kernel reads each of its inputs once, and writes only what a later kernel reads."""

    def __init__(self) -> None:
        self._made: set[int] = set()  # the storages that the present kernel has made
        self._read: dict[int, dict[int, int]] = {}  # and its pieces of the others, by their starts
        self._unwritten: dict[int, int] = {}
        self._of_forward: set[int] = set()  # the storages that such operators have made in forward

    def join(
        self, inputs: Sequence[Piece], outputs: Sequence[Piece], work: Counter[str], backward: bool
    ) -> None:
        """An element-wise operator or a reduction."""
        work["fused kernels"] += not (self._made or self._read)
        for piece in (each for each in inputs if each.storage not in self._made):
            if backward and piece.storage in self._unwritten:
                # Inductor keeps no such result for backward. It works it out again from narrower inputs.
                work["fused bytes"] += self._newly_read(piece) // 2
            else:
                work["fused bytes"] += self._newly_read(piece) + self._unwritten.pop(piece.storage, 0)
        for piece in outputs:
            self._made.add(piece.storage)
            self._unwritten[piece.storage] = piece.size
            if not backward:
                self._of_forward.add(piece.storage)

    def recomputed(self, inputs: Sequence[Piece]) -> int:
        """What it takes to read and write again those inputs of a product in backward that were not kept."""
        again = [piece for piece in inputs if piece.storage in self._of_forward]
        self._of_forward.difference_update(piece.storage for piece in again)
        return 2 * sum(piece.size for piece in again)

    def end(self, inputs: Sequence[Piece], outputs: Sequence[Piece], work: Counter[str]) -> None:
        """Any other operator, which needs its inputs in memory."""
        work["fused bytes"] += sum(self._unwritten.pop(piece.storage, 0) for piece in inputs)
        for piece in outputs:
            self._unwritten.pop(piece.storage, 0)
        self._made.clear()
        self._read.clear()

    def _newly_read(self, piece: Piece) -> int:
        sizes = self._read.setdefault(piece.storage, {})
        before = min(piece.whole, sum(sizes.values()))
        sizes[piece.start] = max(piece.size, sizes.get(piece.start, 0))
        return min(piece.whole, sum(sizes.values())) - before
