"""Notices an in-place write to a view that an FSDP unit returned.

The write drops the hook by which FSDP gathers the unit for backward. torch warns of every view that a unit
returns, which nearly all models do, so distbench hides that warning and looks for the write itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel


@contextmanager
def watching_views(model: nn.Module, report: Callable[[str], None]) -> Iterator[None]:
    """Reports the path of the first such unit when forward ends. Some models come to no harm by it."""
    views: list[tuple[str, Tensor, int]] = []

    def remember(path: str, _unit: nn.Module, _inputs: Any, output: Any) -> None:
        for tensor in _tensors(output):
            if tensor.requires_grad and tensor._base is not None:
                # The alias shares the view's count of writes, and is emptied so that it holds no memory.
                alias = tensor.detach()
                alias.data = alias.new_empty(0)
                views.append((path, alias, alias._version))

    def look(*_: Any) -> None:
        if written := next((path for path, alias, version in views if alias._version != version), None):
            report(written.replace("_fsdp_wrapped_module.", ""))
        views.clear()

    with ExitStack() as stack:
        kinds = FSDPModule | FullyShardedDataParallel
        for path in [path for path, unit in model.named_modules() if isinstance(unit, kinds)]:
            hook = partial(remember, path) if path else look
            stack.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield


def _tensors(value: Any) -> Iterator[Tensor]:
    """In the containers that FSDP looks into."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif is_dataclass(value):
        yield from _tensors([getattr(value, field.name, None) for field in fields(value)])
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _tensors(item)
