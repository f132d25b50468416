"""Keeps a call without gradients from harming the training of a model under FSDP."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch


def leave_no_trace(model: Any, reshard: Callable[[], None]) -> None:
    """FSDP leaves some weights whole until backward, so an optimizer made meanwhile would never move them.

    And if its first call is in inference mode, it gathers into tensors that no training can use again.
    """
    calls: list[ExitStack] = []

    @contextmanager
    def evaluating() -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad():
            yield
        reshard()

    def enter(*_: Any, generates: bool = False) -> None:
        stack = ExitStack()
        if not calls and (generates or not torch.is_grad_enabled()):
            stack.enter_context(evaluating())
        calls.append(stack)

    def leave(*_: Any) -> None:
        calls.pop().close()

    model.register_forward_pre_hook(enter, prepend=True)
    model.register_forward_hook(leave, always_call=True)
    if (sharded_generate := vars(model).get("generate")) is None:
        return

    @wraps(sharded_generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        enter(generates=True)
        try:
            return sharded_generate(*args, **kwargs)
        finally:
            leave()

    model.generate = generate
