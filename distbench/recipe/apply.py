"""Sets the levers on a model, on its FSDP units and on the process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from distbench.compile.compiler import Compiler
from distbench.models.layout import Layout
from distbench.recipe.chunked_loss import Kernel, apply_chunked_loss, exponentiate
from distbench.recipe.levers import Tuning
from distbench.recipe.shared_memory import use_shared_memory
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import keeping_freed_memory


def tune_module(module: nn.Module, tuning: Tuning, compiler: Compiler) -> None:
    """Before compiling and sharding."""
    if "chunked_loss" in tuning.levers:
        kernel: Kernel = exponentiate
        if "compiled_loss" in tuning.levers:
            kernel = compiler.by_arm(kernel)
        apply_chunked_loss(module, str(tuning.head), tuning.shifted_labels, kernel)


def tune_units(module: Any, tuning: Tuning, layout: Layout, ranks: Ranks) -> None:
    """After FSDP2 has sharded the module."""
    if "end_units" in tuning.levers:
        # A look-up's gradient does not depend on the table, and a chunked head has its gradients already.
        for path in (tuning.embedding, tuning.head if "chunked_loss" in tuning.levers else None):
            if path in layout.units:
                module.get_submodule(path).set_unshard_in_backward(False)
    if "keep_last_block" in tuning.levers:
        module.get_submodule(layout.blocks[-1]).set_reshard_after_forward(False)
    if "shared_memory" in tuning.levers:
        use_shared_memory(module, ranks)


def tuned_process(tuning: Tuning) -> AbstractContextManager[None]:
    return keeping_freed_memory() if "keep_memory" in tuning.levers else nullcontext()
