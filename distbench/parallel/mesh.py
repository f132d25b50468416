"""The ranks of a run as a grid with named axes."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distbench.runtime.ranks import Ranks

REPLICATE, SHARD, CONTEXT, TENSOR, EXPERT = "dp_replicate", "dp_shard", "context", "tensor", "expert"
# The ranks over which FSDP spreads a parameter: an ordinary one, and a stack that is cut by experts.
SHARDS, EXPERT_SHARDS = "shards", "expert_shards"
LINES = (TENSOR, CONTEXT, EXPERT, EXPERT_SHARDS, SHARDS, REPLICATE)  # along which a step communicates
_OUTER = "outer"  # what the experts leave of dp_shard
_SPANS = {SHARD: (_OUTER, EXPERT), SHARDS: (_OUTER, EXPERT, CONTEXT), EXPERT_SHARDS: (_OUTER, CONTEXT)}


@dataclass(frozen=True)
class Line:
    """The ranks that differ from this one only along some axes."""

    size: int
    index: int  # of this rank
    group: Any = None  # without one, a collective gives only the shape of its result


@dataclass(frozen=True)
class Mesh:
    axes: dict[str, int]  # sizes, outermost first. An axis that is absent has the size 1
    ranks: Ranks
    expert: int = 1  # neighbours along dp_shard that share out the experts, and so no axis of its own

    @property
    def dp_size(self) -> int:
        """The number of different batches in a micro-step."""
        return self.size(REPLICATE) * self.size(SHARD)

    @property
    def dp_rank(self) -> int:
        """Which of those batches this rank takes."""
        return self.coordinate(REPLICATE) * self.size(SHARD) + self.coordinate(SHARD)

    @property
    def ranks_a_batch(self) -> int:
        """Those that take the same batch. They are neighbours."""
        return self.ranks.world_size // self.dp_size

    def size(self, name: str) -> int:
        """`name` is an axis, SHARDS or EXPERT_SHARDS, here and below."""
        return math.prod(size for size, _ in self._steps(name))

    def coordinate(self, name: str) -> int:
        index = 0
        for size, stride in self._steps(name):
            index = index * size + self.ranks.rank // stride % size
        return index

    def members(self, name: str, rank: int | None = None) -> list[int]:
        """The ranks of the line through that rank, or through this one."""
        rank, steps = self.ranks.rank if rank is None else rank, self._steps(name)
        first = rank - sum(rank // stride % size * stride for size, stride in steps)
        offsets = product(*(range(0, size * stride, stride) for size, stride in steps))
        return [first + sum(each) for each in offsets]

    def line(self, name: str, connected: bool = True) -> Line:
        """One that is not `connected` is that of rank 0, so that all ranks decide alike on it."""
        if not connected:
            return Line(self.size(name), 0)
        return Line(self.size(name), self.coordinate(name), self.group(name))

    def group(self, name: str) -> Any:
        """All ranks must ask for a group in the same order, since the first call makes it."""
        if name in (REPLICATE, SHARDS) and self.size(name) == self.ranks.world_size:
            return dist.group.WORLD
        made, key = self.ranks.groups, self._key(name)
        if key not in made:
            firsts = self._firsts(name)
            made[key] = dist.new_subgroups_by_enumeration([self.members(name, rank) for rank in firsts])[0]
        return made[key]

    def name_of(self, group_name: str) -> str:
        """The line that a collective's group belongs to."""
        for (name, _), group in self.ranks.groups.items():
            if group.group_name == group_name:
                return name
        return SHARDS if SHARD in self.axes and self.size(REPLICATE) < self.ranks.world_size else REPLICATE

    def device_mesh(self, shards: str = SHARDS) -> DeviceMesh:
        """What FSDP takes: this rank's shards, and their replicas if the strategy has any."""
        kind = self.ranks.device.type
        if REPLICATE not in self.axes:
            return DeviceMesh.from_group(self.group(shards), kind, mesh_dim_names=(shards,))
        groups = [self.group(REPLICATE), self.group(shards)]
        grid = [self.members(shards, rank) for rank in self.members(REPLICATE)]
        return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=(REPLICATE, shards))

    def _steps(self, name: str) -> list[tuple[int, int]]:
        """The size of each axis that the line spans, and how many ranks apart its neighbours are."""
        grid: dict[str, int] = {}
        for axis, size in self.axes.items():
            grid |= {_OUTER: size // self.expert, EXPERT: self.expert} if axis == SHARD else {axis: size}
        sizes, spanned = list(grid.values()), _SPANS.get(name, (name,))
        return [(grid[axis], math.prod(sizes[i + 1 :])) for i, axis in enumerate(grid) if axis in spanned]

    def _firsts(self, name: str) -> list[int]:
        steps, ranks = self._steps(name), range(self.ranks.world_size)
        return [rank for rank in ranks if not any(rank // stride % size for size, stride in steps)]

    def _key(self, name: str) -> tuple[str, tuple[int, ...]]:
        return name, tuple(self.members(name, 0))


def axis_of(line: str) -> str:
    """The axis to which a result charges a line's traffic. All of FSDP's shards count as dp_shard."""
    return SHARD if line in (SHARDS, EXPERT_SHARDS) else line
