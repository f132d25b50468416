"""Chooses the implementation of attention in a model of transformers, and reads back the one that it has."""

import importlib.util
from functools import partial
from typing import Any

from torch import nn

from distbench.config.schema import Config
from distbench.errors import BadInput, first_line, unknown
from distbench.transforms.transform import Role, Site, Transform

WRITTEN_IN_TORCH = ("eager", "sdpa")  # they run in fp64 and on fake tensors, and their FLOPs can be counted
# For each kernel, the module that holds it and how that is installed.
_PACKAGES = {
    "flash_attention_2": ("flash_attn", "pip install flash-attn --no-build-isolation"),
    "flash_attention_3": ("flash_attn_interface", "pip install ./hopper, in a clone of flash-attention"),
    "flash_attention_4": ("flash_attn", "pip install flash-attn-4"),
}
_HUB_PACKAGE = ("kernels", "pip install kernels")


def choose(config: Config, draft: Site) -> Transform | None:
    if (name := config.attention) == "auto":
        return None
    module: Any = draft.module
    if not is_of_transformers(module) or not implementation_of(module):
        lack = "has no attention" if is_of_transformers(module) else "is not one"
        raise BadInput(f"attention={name} is for the models of transformers, and {config.model.name} {lack}")
    from distbench.transforms import attention_kernels  # transformers takes seconds to import

    if name not in attention_kernels.known_names() and "/" not in name:
        raise unknown("attention", name, ["auto", *attention_kernels.known_names(), "ORG/KERNEL"])
    if obstacle := _obstacle(config, module):
        raise BadInput(f"attention={name} {obstacle}")
    if draft.simulated and name not in WRITTEN_IN_TORCH:
        note = f"attention={name} is taken to work on the hardware, at the cost of torch's flash kernel"
        return Transform(lambda site: attention_kernels.use_stand_in(site.module), notes=[note])
    _set(name, draft)
    if name == "flex_attention":
        attention_kernels.keep_flex_compiled()
    found = implementation_of(module)
    notes = [f"attention={name} was asked for, and transformers gave this model {found}"] * (found != name)
    # Eager attention rounds its scores, and the baseline must show what that costs.
    roles: tuple[Role, ...] = ("arms", "baseline") if name == "eager" else ("arms",)
    return Transform(partial(_set, name), roles, off="attention=auto", notes=notes)


def is_of_transformers(module: nn.Module) -> bool:
    return hasattr(module, "set_attn_implementation")


def _obstacle(config: Config, module: Any) -> str | None:
    name, other = config.attention, config.model.config.get("attn_implementation")
    if other not in (None, name):
        return f"contradicts model.config.attn_implementation={other}; drop one of them"
    flag = "_supports_flash_attn" if "flash" in name else f"_supports_{name.replace('attention', 'attn')}"
    if not getattr(module, flag, True):
        return f"is not offered by transformers for {type(module).__name__}; use attention=auto"
    if name == "flex_attention" and config.device != "cuda" and (config.trains or config.device != "cpu"):
        lack = "no backward pass" if config.device == "cpu" else "no kernel"
        return f"has {lack} on device={config.device}; use attention=sdpa, or a GPU"
    if "flash" in name and config.device == "cpu":
        return f"needs a GPU{_lacking_package(name)}; on device=cpu use attention=sdpa"
    if "flash" in name and config.precision == "fp32":
        return "has no fp32; use precision=bf16, or attention=sdpa"
    return None


def _lacking_package(name: str) -> str:
    package, command = _HUB_PACKAGE if "/" in name else _PACKAGES.get(name, ("torch", ""))
    return "" if importlib.util.find_spec(package) else f" and the module {package} ({command})"


def _set(name: str, site: Site) -> None:
    module: Any = site.module
    before = implementation_of(module)
    try:
        module.set_attn_implementation(name)
    except Exception as error:  # a kernel's import or download may raise anything
        if lacking := _lacking_package(name):
            raise BadInput(f"attention={name} needs {lacking.removeprefix(' and ')}") from error
        raise BadInput(f"attention={name} cannot be loaded: {first_line(error)}") from error
    if before != name and implementation_of(module) == before and before in WRITTEN_IN_TORCH:
        raise BadInput(
            f"{type(module).__name__} chooses its attention as it is built, so attention={name} cannot "
            f"change it; use model.config.attn_implementation={name}"
        )


def use_plain_attention(module: Any) -> None:
    """Takes a model off a kernel that has no fp64, which model.config.attn_implementation may have chosen."""
    found = implementation_of(module)
    if is_of_transformers(module) and found and not set(found.split(", ")) <= set(WRITTEN_IN_TORCH):
        caps_scores = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        module.set_attn_implementation("sdpa" if module._supports_sdpa and not caps_scores else "eager")


def implementation_of(model: nn.Module) -> str | None:
    """What the attention layers of a model of transformers are set to. Its parts may differ."""
    found, inherited = set(), dict[str, str | None]()
    for path, part in model.named_modules():
        own = getattr(getattr(part, "config", None), "_attn_implementation", None)
        inherited[path] = own or inherited.get(path.rpartition(".")[0])
        if "attention" in type(part).__name__.lower() or hasattr(part, "is_causal"):
            found.add(inherited[path])
    return ", ".join(sorted(filter(None, found))) or None
