"""Whether somebody else's model runs compiled, and by which back end. It reads dynamo's private marks."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch._dynamo.utils import counters

from distbench.compile.compiler import Compiler
from distbench.config.schema import CompileConfig
from distbench.results.record import Compilation


def graphs_so_far() -> int:
    """Of the whole process."""
    return counters["stats"]["unique_graphs"]


def compiled_parts(model: nn.Module) -> dict[nn.Module, str]:
    """The back end of each module that torch.compile has been put on."""
    found = {}
    for part in model.modules():
        for function in (vars(part).get("_compiled_call_impl"), vars(part).get("forward")):
            if function is not None and _is_compiled(function := inspect.unwrap(function, stop=_is_compiled)):
                found[part] = _backend_of(function)
    return found


def _is_compiled(function: Any) -> bool:
    if getattr(function, "_torchdynamo_disable", False) or not inspect.isfunction(function):
        return False
    return hasattr(function, "_torchdynamo_orig_callable") and "callback" in function.__code__.co_freevars


def _backend_of(function: Any) -> str:
    backend = inspect.getclosurevars(function).nonlocals["callback"]
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return str(getattr(backend, "compiler_name", None) or getattr(backend, "name", None) or likely_backend())


def likely_backend() -> str:
    """By the stages that have counted anything."""
    return (
        "inductor" if counters.get("inductor") else "aot_eager" if counters.get("aot_autograd") else "eager"
    )


def observe(backend: str, scope: str) -> Compilation:
    return replace(Compiler(CompileConfig(backend), scope=scope).observe(None), graphs=graphs_so_far())


def watch_calls(model: nn.Module, watcher: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Shows the watcher the arguments of each call, outside any graph. Returns what ends that."""
    if (compiled := vars(model).get("_compiled_call_impl")) is None:  # which would trace a hook
        return model.register_forward_pre_hook(lambda _, *call: watcher(*call), with_kwargs=True).remove

    def call(*args: Any, **kwargs: Any) -> Any:
        watcher(args, kwargs)
        return compiled(*args, **kwargs)

    vars(model)["_compiled_call_impl"] = call
    return lambda: vars(model).update(_compiled_call_impl=compiled)
