"""The ranks of a run as a grid with named axes."""

import math
from dataclasses import dataclass
from typing import Any

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distbench.runtime.ranks import Ranks

REPLICATE, SHARD = "dp_replicate", "dp_shard"


@dataclass(frozen=True)
class Mesh:
    axes: dict[str, int]  # sizes, outermost first. An axis that is absent has the size 1
    ranks: Ranks

    @property
    def dp_size(self) -> int:
        """The number of different batches in a micro-step."""
        return self.size(REPLICATE) * self.size(SHARD)

    @property
    def dp_rank(self) -> int:
        """Which of those batches this rank takes."""
        return self.coordinate(REPLICATE) * self.size(SHARD) + self.coordinate(SHARD)

    def size(self, axis: str) -> int:
        return self.axes.get(axis, 1)

    def stride(self, axis: str) -> int:
        """How many ranks apart two neighbours along the axis are."""
        return math.prod(list(self.axes.values())[list(self.axes).index(axis) + 1 :])

    def coordinate(self, axis: str) -> int:
        return self.ranks.rank // self.stride(axis) % self.axes[axis] if axis in self.axes else 0

    def group(self, axis: str) -> Any:
        """The process group along the axis. None stands for all ranks, as in torch."""
        return None if self.size(axis) == self.ranks.world_size else self.device_mesh().get_group(axis)

    def device_mesh(self) -> DeviceMesh:
        made, key = self.ranks.device_meshes, tuple(self.axes.items())
        if key not in made:
            names, shape = zip(*key, strict=True)
            made[key] = init_device_mesh(self.ranks.device.type, shape, mesh_dim_names=names)
        return made[key]
