"""parallel=hsdp: FSDP2 within each of several replicas."""

import math

from distbench.errors import BadInput
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.mesh import REPLICATE, SHARD


class HSDP(FSDP2):
    def axes(self) -> dict[str, int]:
        world_size, settings = self.ranks.world_size, self.settings
        # A replica is a node, or as many nodes as its other axes need.
        least = math.lcm(self.ranks.local_size, settings.ranks_a_batch * settings.expert)
        replicas = settings.replicate or max(world_size // least, 2)
        if world_size % replicas:
            raise BadInput(
                f"parallel=hsdp cannot split {world_size} rank(s) into {replicas} replicas; "
                f"set parallel.replicate to a divisor of {world_size}"
            )
        return {REPLICATE: replicas, SHARD: world_size // replicas // settings.ranks_a_batch}


STRATEGY = HSDP
