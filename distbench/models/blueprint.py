"""Turns a model's config into the means of building it."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from distbench.config.schema import ModelConfig
from distbench.errors import BadInput, first_line, unknown


@dataclass(frozen=True)
class Blueprint:
    construct: Callable[[], nn.Module]  # the plain constructor, which initialises its own weights
    kind: str | None
    changes: list[str] = field(default_factory=list)
    checkpoint_files: list[Path] | None = None  # set for pretrained weights, and empty if not safetensors
    load_whole: Callable[[], nn.Module] | None = None  # the library's loader for those weights
    needs_values: bool = True  # a plan needs only the shapes


def find_blueprint(model: ModelConfig) -> Blueprint:
    if model.build is None:
        from distbench.models import hub  # transformers takes seconds to import

        return hub.from_hub(model) if model.hub else hub.from_architecture(model)
    build = import_function("model.build", model.build)
    parameters = inspect.signature(build).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in model.config.keys() - parameters.keys():
            raise unknown(f"argument of {model.build}: model.config key", key, parameters or ["(none)"])
    return Blueprint(partial(_construct, build, model), model.kind)


def _construct(build: Callable[..., Any], model: ModelConfig) -> nn.Module:
    try:
        module = build(**model.config)
    except (TypeError, ValueError) as error:
        if not model.config:
            raise
        raise BadInput(f"model.config does not suit {model.build}: {first_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise BadInput(f"{model.build} returned a {type(module).__name__}, not an nn.Module")
    # FSDP hooks the backward pass onto the tensors that it can find in the output, so the output
    # must be a container that it knows.
    module.register_forward_hook(_as_mapping)
    return module


def _as_mapping(_module: nn.Module, _inputs: object, output: Any) -> Mapping[str, Any]:
    if isinstance(output, Tensor):
        return {"loss": output} if output.numel() == 1 else {"output": output}
    if isinstance(output, Mapping):
        return output
    names = getattr(output, "_fields", None) or getattr(output, "__dict__", ())
    if not names and isinstance(output, tuple | list):
        return {"output": output}
    return {name: getattr(output, name) for name in (*names, "loss") if hasattr(output, name)}


def loss_of(output: Mapping[str, Any]) -> Tensor:
    loss = output.get("loss")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise BadInput("the model's forward must return a scalar loss, or an object with a scalar .loss")
    return loss.reshape(())


def import_function(key: str, path: str) -> Callable[..., Any]:
    """Finds `package.module.function`, on the Python path or in the current folder."""
    module_name, _, name = path.replace(":", ".").rpartition(".")
    if not module_name or not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise BadInput(f"{key}={path} must be a dotted path such as my_module.function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise BadInput(f"{key}={path}: {error}; run from its folder, or add that to PYTHONPATH") from error
    if not callable(getattr(module, name, None)):
        offered = [item for item, value in vars(module).items() if inspect.isfunction(value)]
        raise unknown(f"function in {module_name}: {key}", name, offered or ["(none)"])
    return getattr(module, name)
