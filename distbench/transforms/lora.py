"""Adds peft's LoRA adapters to a model that has no weights yet, and gives them their first values."""

import math
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distbench.config.schema import Config, LoraConfig
from distbench.errors import BadInput, first_line, missing_extra
from distbench.models.linears import layers_of_blocks, linear_layers, stacked_experts
from distbench.models.names import matching, no_match, short_names
from distbench.models.weights import mix_seed
from distbench.transforms.transform import Site, Transform

_HOLDER = "adapted_by_distbench"
_MOVED_SIZE = 0.002  # of an element of the update B·A in the check: a tenth of a usual weight


def find_targets(module: nn.Module, blocks: list[str], settings: LoraConfig) -> list[str]:
    """The paths of the linear layers to adapt, and the names of the stacked experts."""
    layers = linear_layers(module)
    if any(".lora_" in path for path in layers):
        raise BadInput("this model has LoRA adapters already, and they are what trains; drop lora.rank")
    if settings.uses_default_targets:
        if not (found := layers_of_blocks(module, blocks)):
            others = f"; name others in lora.targets: {', '.join(short_names(layers))}" if layers else ""
            raise BadInput(f"lora.rank finds no linear layer in this model's blocks{others}")
        return found
    candidates = [*layers, *stacked_experts(module)]
    chosen: set[str] = set()
    for pattern in settings.targets:
        if not (found := matching(pattern, candidates)):
            raise no_match("lora.targets", pattern, "linear layer", candidates)
        chosen.update(found)
    if settings.dropout and (stacked := chosen.difference(layers)):
        raise BadInput(f"lora.dropout cannot act on {min(stacked)}, since peft adapts it as one weight")
    return [name for name in candidates if name in chosen]


def add_adapters(module: nn.Module, targets: list[str], settings: LoraConfig) -> None:
    """Wraps each target in place, with its adapter on the meta device, and freezes all else."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise missing_extra("lora.rank", "peft", "lora") from error
    modules = dict(module.named_modules())
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.scaled_alpha,
        lora_dropout=settings.dropout,
        target_modules=[f"{_HOLDER}.{name}" for name in targets if name in modules],
        target_parameters=[f"{_HOLDER}.{name}" for name in targets if name not in modules],
    )
    # Inside a holder, peft takes the targets as they are. It would otherwise reinterpret some by model_type.
    holder = nn.ModuleDict({_HOLDER: module})
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="fan_in_fan_out")  # it sets that by itself
            peft.inject_adapter_in_model(config, holder)
    except ValueError as error:
        raise BadInput(f"peft cannot adapt this model: {first_line(error)}") from error


def choose(config: Config, draft: Site) -> Transform | None:
    """Only the arms get it, so that the check holds it against peft's own way."""
    if not (config.lora.rank and _adapted_experts(draft.module)):
        return None

    def apply(site: Site) -> None:
        for outermost in _adapted_experts(site.module):
            _merge_in_forward(outermost)

    return Transform(apply, changes=["the experts' adapters are merged without parametrize, to compile"])


def _adapted_experts(module: nn.Module) -> list[nn.Module]:
    from peft.tuners.lora.layer import ParamWrapper

    wrappers = [part for part in module.modules() if isinstance(part, ParamWrapper)]
    inner = {wrapper.base_layer for wrapper in wrappers}
    return [wrapper for wrapper in wrappers if wrapper not in inner]


def _merge_in_forward(outermost: Any) -> None:
    """Gives stacked experts the same merged weights as peft does, in a way that dynamo can trace.

    peft nests one wrapper for each weight, and each makes a new class in every call, which would recompile.
    """
    wrappers = [part for part in outermost.modules() if type(part) is type(outermost)]
    experts = outermost.get_base_layer()

    def forward(*args: Any, **kwargs: Any) -> Any:
        merged = {}
        for wrapper in wrappers:
            left, right, scaling = wrapper.get_delta_factors("default")
            merged[wrapper.parameter_name] = torch.baddbmm(wrapper.get_param(), left, right, alpha=scaling)
        return torch.func.functional_call(experts, merged, args, kwargs, tie_weights=False)

    outermost.forward = forward


def drawer(module: nn.Module, seed: int, moved: bool) -> Callable[[str], Tensor]:
    """Returns what gives an adapter's weight by peft's rule, from its name alone, so that all ranks agree.

    B starts at zero, and then so does every gradient of A. The check therefore takes a B that has `moved`.
    """
    # Looked up now, since sharding changes paths and shapes.
    layers: dict[str, Any] = dict(module.named_modules())
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}

    def draw(name: str) -> Tensor:
        path, _, matrix = name.rpartition(".lora_")
        layer, value = layers[path], torch.zeros(shapes[name], device="cpu")
        generator = torch.Generator().manual_seed(mix_seed(seed, zlib.crc32(name.encode())))
        bound = 1 / math.sqrt(layer.in_features)
        if matrix.startswith("A"):
            return value.uniform_(-bound, bound, generator=generator)
        gain = layer.scaling["default"] * math.sqrt(layer.r["default"] / 3) * bound  # from B to the update
        return value.normal_(0, _MOVED_SIZE / gain, generator=generator) if moved else value

    return draw


def describe(targets: list[str], settings: LoraConfig) -> str:
    dropout = f" and dropout {settings.dropout:g}" if settings.dropout else ""
    return (
        f"LoRA of rank {settings.rank} with alpha {settings.scaled_alpha:g}{dropout} on {len(targets):,} "
        f"layer(s): {', '.join(short_names(targets))}; all other weights are frozen"
    )
