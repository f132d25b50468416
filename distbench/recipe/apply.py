"""Sets the levers on a model's FSDP units and on the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from distbench.models.layout import Layout
from distbench.recipe.direct import DirectGather, DirectReduce
from distbench.recipe.levers import Recipe
from distbench.recipe.shared_memory import Collectives, use_shared_memory
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import keeping_freed_memory


def tune_units(model: nn.Module, recipe: Recipe, layout: Layout, ranks: Ranks) -> None:
    """Sets the levers that act on the units of FSDP2, once it has sharded the module."""
    if not isinstance(model, FSDPModule):  # as when the check tries another strategy
        return
    module: Any = model
    if "end_units" in recipe.levers:
        # A look-up's gradient does not depend on the table, and a chunked head has its gradients already.
        for path in (recipe.embedding, recipe.head if "chunked_loss" in recipe.levers else None):
            if path in layout.units:
                module.get_submodule(path).set_unshard_in_backward(False)
    if "keep_last_block" in recipe.levers:
        module.get_submodule(layout.blocks[-1]).set_reshard_after_forward(False)
    if "shared_memory" in recipe.levers:
        direct = "direct_collectives" in recipe.levers
        gather, reduce = (DirectGather(), DirectReduce()) if direct else (Collectives(), Collectives())
        use_shared_memory(module, ranks, gather, reduce)


def begin_micro_step(model: nn.Module, recipe: Recipe, last: bool) -> None:
    if "keep_gathered" in recipe.levers and isinstance(model, FSDPModule):
        model.set_reshard_after_backward(last)


def tuned_process(recipe: Recipe) -> AbstractContextManager[None]:
    return keeping_freed_memory() if "keep_memory" in recipe.levers else nullcontext()
