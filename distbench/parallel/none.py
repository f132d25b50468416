"""parallel=none: the plain model, with no communication."""

from distbench.errors import BadInput
from distbench.parallel.strategy import Strategy


class Unwrapped(Strategy):
    def check(self, trains: bool) -> None:
        if trains and (count := self.ranks.world_size) > 1:
            raise BadInput(f"parallel=none would train {count} unrelated models; use parallel=ddp")


STRATEGY = Unwrapped
