"""Has inductor work pointwise results out again in backward, where it would keep them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._functorch.config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

# The partitioner's list of operators that may be recomputed stays. A memory budget would drop that list,
# and then spare only the products that torch knows by name: not those of experts, or packed attention.
_LIFTED_BANS = ("materialized_backward", "used_far_apart", "long_fusible_chains")


class _SumsOverTokens(CustomGraphPass):
    """Leaves to ATen a CPU's sums over rows, such as the gradient of a norm's weight.

    A generated loop walks down the columns of all that it recomputes from, and they evict one another.
    """

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sum.dim_IntList):
            summed, dims = node.all_input_nodes[0].meta["val"], node.args[1]
            if summed.is_cpu and isinstance(dims, list) and dims and not {-1, summed.dim() - 1} & set(dims):
                node.meta["should_fallback"] = True

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


@contextmanager
def recomputing_pointwise() -> Iterator[dict[str, Any]]:
    """Goes around the compiling of a forward graph. Yields options, since backward is compiled later."""
    with torch._functorch.config.patch({f"ban_recompute_{ban}": False for ban in _LIFTED_BANS}):
        yield {"post_grad_custom_post_pass": _SumsOverTokens()}
