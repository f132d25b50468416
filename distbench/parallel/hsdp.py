"""parallel=hsdp: FSDP2 within each of several replicas."""

from distbench.errors import BadInput
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.mesh import REPLICATE, SHARD


class HSDP(FSDP2):
    def axes(self) -> dict[str, int]:
        world_size = self.ranks.world_size
        replicas = self.settings.replicate or max(world_size // self.ranks.local_size, 2)
        if world_size % replicas:
            raise BadInput(
                f"parallel=hsdp cannot split {world_size} rank(s) into {replicas} replicas; "
                f"set parallel.replicate to a divisor of {world_size}"
            )
        return {REPLICATE: replicas, SHARD: world_size // replicas}


STRATEGY = HSDP
