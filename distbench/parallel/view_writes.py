"""Notices an in-place write to a view that an FSDP unit returned.

The write drops the hook by which FSDP gathers the unit for backward. torch warns of every view that a unit
returns, which nearly all models do, so distbench hides that warning and looks for the write itself.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from distbench.runtime.nested import tensors_in


@contextmanager
def watching_views(units: dict[str, nn.Module], report: Callable[[str], None]) -> Iterator[None]:
    """Reports the path of the first such unit when forward ends. Some models come to no harm by it."""
    views: list[tuple[str, Tensor, int]] = []

    def remember(path: str, _unit: nn.Module, _inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.requires_grad and tensor._base is not None:
                # The alias shares the view's count of writes, and is emptied so that it holds no memory.
                alias = tensor.detach()
                alias.data = alias.new_empty(0)
                views.append((path, alias, alias._version))

    def look(*_: Any) -> None:
        if written := next((path for path, alias, version in views if alias._version != version), None):
            report(written)
        views.clear()

    with ExitStack() as stack:
        for path, unit in units.items():
            stack.enter_context(unit.register_forward_hook(partial(remember, path) if path else look))
        yield
