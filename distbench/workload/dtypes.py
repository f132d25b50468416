"""What a run does to parameters that are not plain fp32: it keeps them, refuses them or says so."""

import re
from collections import defaultdict

import torch
from torch import nn
from torch.torch_version import TorchVersion

from distbench.config.schema import SHARDED
from distbench.errors import BadInput
from distbench.runtime.precision import Precision

_MOST_NAMES = 4


def dtype_changes(module: nn.Module, precision: Precision, strategy: str) -> list[str]:
    """Lists the parameters that compute in another dtype than their model asks for."""
    changed: dict[tuple[torch.dtype, str], list[str]] = defaultdict(list)
    kept_in_fp32 = [
        pattern
        for part in module.modules()
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(part, attribute, None) or ()
    ]
    asks_for_fp32 = re.compile(
        "|".join(rf"(^|\.){p.replace('*', '.*')}($|\.)" for p in set(kept_in_fp32)) or "(?!)"
    )
    # Precision is about fp32 parameters, unless the model has chosen fp32 for some and not for others.
    mixed = len({p.dtype for p in module.parameters() if p.is_floating_point()}) > 1
    for name, parameter in module.named_parameters():
        if not parameter.is_floating_point():
            _refuse_if_lost(name, parameter, strategy)
        elif parameter.dtype == precision.weights:
            continue
        elif asks_for_fp32.search(name):
            changed[parameter.dtype, "transformers can keep it in fp32, and distbench does not"].append(name)
        elif mixed or parameter.dtype != torch.float32:
            changed[parameter.dtype, f"precision={precision.name} applies to every weight"].append(name)
    return [
        f"{_patterns(names)}: {_short(precision.weights)} instead of {_short(own)}; {reason}"
        for (own, reason), names in changed.items()
    ]


def _refuse_if_lost(name: str, parameter: nn.Parameter, strategy: str) -> None:
    """Refuses a complex or integer parameter that the strategy would cast, or cannot hold."""
    holds_frozen = strategy != "fsdp1" and TorchVersion(torch.__version__) >= "2.13.0.dev"
    if strategy in SHARDED and (parameter.requires_grad or not holds_frozen):
        raise BadInput(
            f"{name} is {_short(parameter.dtype)}, which parallel={strategy} cannot keep; use parallel=ddp"
        )


def _patterns(names: list[str]) -> str:
    """The names, with * for the number of a layer."""
    patterns = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))
    if len(patterns) == len(names):
        patterns = names
    more = f" and {len(patterns) - _MOST_NAMES} more" if len(patterns) > _MOST_NAMES else ""
    return ", ".join(patterns[:_MOST_NAMES]) + more


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
