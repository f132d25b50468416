"""Whether the degrees of a mesh divide what they must, and which ones would."""

import math
from collections.abc import Mapping

from distbench.config.schema import DEGREES, ParallelConfig
from distbench.errors import BadInput

_MOST_LISTED = 12


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def largest_divisor(number: int, most: int) -> int:
    return max(each for each in divisors(number) if each <= most)


def check_divides(axis: str, degree: int, counts: Mapping[str, int]) -> None:
    """Raises BadInput unless the degree divides each count. Its key says what it is, as "the 8 heads"."""
    if what := next((what for what, count in counts.items() if count % degree), None):
        *others, last = divisors(math.gcd(*counts.values()))[:_MOST_LISTED]
        choices = " or ".join(filter(None, (", ".join(map(str, others)), str(last))))
        raise BadInput(f"parallel.{axis}={degree} does not divide {what}; it can be {choices}")


def rows_a_rank(global_batch: int, dp_size: int) -> int:
    """Of one step. Raises BadInput unless all data-parallel ranks get as many."""
    each, left_over = divmod(global_batch, dp_size)
    if left_over:
        ranks = f"{dp_size} data-parallel ranks"
        raise BadInput(f"global_batch_size={global_batch} cannot be split evenly over {ranks}")
    return each


def ranks_for(axis: str, parallel: ParallelConfig, world_size: int, replicas: int) -> dict[str, int]:
    """The ranks that this axis must divide, once the replicas and the axes before it have taken theirs."""
    before = {key: getattr(parallel, key) for key in DEGREES[: DEGREES.index(axis)]}
    taken = {key: size for key, size in ({"replicate": replicas} | before).items() if size > 1}
    left = world_size // math.prod(taken.values())
    keys = " and ".join(f"parallel.{key}={size}" for key, size in taken.items())
    whole = f"the world size of {world_size}"
    return {f"the {left} rank(s) left of {whole} by {keys}" if taken else whole: left}
