"""What a recorded job is, read from its live model."""

import sys
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args, get_type_hints

import torch
from torch import nn

from distbench.compile import found as compiled
from distbench.config.command_line import as_words, read_settings
from distbench.config.compose import load_config
from distbench.config.keys import is_among
from distbench.config.schema import DEGREES, WandbConfig
from distbench.errors import BadInput, unknown
from distbench.live.handle import Handle, handle_of
from distbench.live.saving import digest
from distbench.live.twin import stock_class, unwrapped, weightless_copy
from distbench.models.layout import repeated_blocks
from distbench.parallel.found import Found, find_sharding
from distbench.parallel.mesh import EXPERT, REPLICATE
from distbench.parallel.split import SPLITS_LOSS
from distbench.results.record import Compilation, ModelFacts, Sharding
from distbench.results.recorded import RECORDED, UNREAD
from distbench.transforms.attention import implementation_of

_KEYS = ("model", "size", "peak_tflops", "wandb")
_WANDB_MODES = get_args(get_type_hints(WandbConfig)["mode"])
_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Label:
    settings: dict[str, Any]  # by dotted keys
    facts: ModelFacts
    sharding: Sharding
    device: torch.device
    products: torch.dtype | None  # whose peak MFU is a share of
    compile: Compilation | None
    attention: str | None
    levers: list[str]
    structure: str  # a digest, which the stages of a pipeline do not share


def first_config(keys: tuple[str, ...], model: nn.Module) -> dict[str, Any]:
    """A whole config, so that every view can read it, in which what nobody has read is None."""
    if not isinstance(model, nn.Module):
        raise BadInput(f"record takes an nn.Module first, and not a {type(model).__name__}")
    if not all(isinstance(key, str) for key in keys):
        raise BadInput('record takes keys as text, as in "wandb.mode=offline", and a folder as output_dir=')
    settings = read_settings(keys)
    for key in settings:
        if not is_among(key.lstrip("+"), _KEYS):
            raise BadInput(
                f"record reads {key} from the job or has no use for it; it takes only {', '.join(_KEYS)}"
            )
    named = "model" in settings
    stand_in = {} if named else {"model": "hf", "model.hub": RECORDED}
    # A variable that wandb rejects is the job's own matter, and no reason to stop it.
    config = asdict(load_config(as_words(stand_in | settings | {"wandb.mode": "disabled"})))
    if (mode := settings.get("wandb.mode", "auto")) not in _WANDB_MODES:
        raise unknown("wandb.mode", mode, _WANDB_MODES)
    config["wandb"]["mode"] = mode
    if not named:
        base = _base(model)
        source = (
            settings.get("model.hub") or getattr(getattr(base, "config", None), "name_or_path", None) or None
        )
        if "model.name" not in settings:
            config["model"]["name"] = "hf" if source else stock_class(base).__name__
        config["model"]["hub"] = None if "model.name" in settings else source and str(source)
    config["model"]["wrap"] = None
    config |= dict.fromkeys(UNREAD) | {"data": RECORDED, "accuracy": False, "diagnose": False}
    return config | dict.fromkeys(("batch_size", "seq_len"))


def _base(model: nn.Module) -> Any:
    inner: Any = unwrapped(model)
    return unwrapped(inner.get_base_model()) if hasattr(type(inner), "get_base_model") else inner  # peft's


def stock_twin(model: nn.Module) -> Any:
    handle = handle_of(model)
    return weightless_copy(handle.stock if handle else model)


def read_label(
    model: nn.Module, name: str, world_size: int, autocast: torch.dtype | None, is_traced: bool
) -> Label:
    """`autocast` is what a call of the model ran under. One that `is_traced` lay inside a compiled step."""
    handle, twin = handle_of(model), stock_twin(model)
    found = find_sharding(handle.wrapper if handle else model, world_size)
    sharding = _with_degrees(found.sharding, handle) if handle else found.sharding
    precision, products = _precision(model, twin, found, autocast, is_traced)
    products = None if _spans_devices(model) else products
    compilation = _compilation(model, handle, is_traced)
    checkpointing, share = _checkpointing(model, twin, handle)
    levers = handle.levers if handle else []
    settings = {
        "device": found.device.type,
        "precision": precision,
        "recipe": "tuned" if levers else "stock",
        "checkpointing": checkpointing,
        "checkpoint_share": share,
        "parallel.name": sharding.strategy,
        "parallel.replicate": sharding.axes[REPLICATE] if sharding.strategy == "hsdp" else None,
        "parallel.reshard_after_forward": found.reshards,
        "parallel.cpu_offload": found.offloads,
        **{f"parallel.{axis}": sharding.axes.get(axis, 1) for axis in DEGREES},
        "compile.name": compilation.backend if compilation else "none",
        "compile.scope": compilation.scope if compilation else "block",
    }
    weights = dict(twin.named_parameters())
    facts = ModelFacts(
        name,
        sum(weight.numel() for weight in weights.values()),
        sum(weight.numel() for weight in weights.values() if weight.requires_grad),
        stock_class(_base(model)).__name__,
        getattr(getattr(twin, "config", None), "_commit_hash", None),
        changes=[*handle.workload.facts.changes] if handle else [],
    )
    structure = digest([(name, weight.shape) for name, weight in weights.items()])
    attention = implementation_of(unwrapped(model))
    return Label(settings, facts, sharding, found.device, products, compilation, attention, levers, structure)


def _spans_devices(model: nn.Module) -> bool:
    """One process with several GPUs has more than the peak of one."""
    replicas = (len(part.device_ids) for part in model.modules() if isinstance(part, nn.DataParallel))
    return max(replicas, default=1) > 1 or len({p.device for p in model.parameters() if p.is_cuda}) > 1


def _with_degrees(sharding: Sharding, handle: Handle) -> Sharding:
    """distbench cuts plain tensors, which show no mesh."""
    workload = handle.workload
    axes = workload.strategy.mesh.axes | workload.config.parallel.degrees
    return replace(
        sharding,
        strategy=workload.strategy.label(handle.wrapper)[0],
        axes=axes,
        mesh=sharding.mesh and [size for axis, size in axes.items() if axis != EXPERT],
        sequence_parallel=workload.split.sequence,
        loss_parallel=vars(handle.wrapper).get(SPLITS_LOSS, False),
    )


def _precision(
    model: nn.Module, twin: nn.Module, found: Found, autocast: torch.dtype | None, is_traced: bool
) -> tuple[str, torch.dtype | None]:
    if any("Float8Linear" in type(part).__name__ for part in model.modules()):
        return "fp8", torch.float8_e4m3fn
    sizes = Counter[torch.dtype]()
    for weight in twin.parameters():
        sizes[weight.dtype] += weight.numel() * weight.is_floating_point()
    weights = found.gathered_dtype or max(sizes, key=sizes.__getitem__, default=torch.float32)
    if weights != torch.float32:
        return _NAMES.get(weights, str(weights)), weights if weights in _NAMES else None
    if half := autocast or _autocast_inside(model):
        return "amp", half
    return ("auto", None) if is_traced else ("fp32", torch.float32)


def _autocast_inside(model: nn.Module) -> torch.dtype | None:
    """parallelize and accelerate begin it inside the model's forward."""
    if (handle := handle_of(model)) and handle.workload.precision.name == "amp":
        return handle.workload.precision.products
    if any("_original_forward" in vars(part) for part in model.modules()) and "accelerate" in sys.modules:
        from accelerate.state import AcceleratorState

        return torch.float16 if AcceleratorState().mixed_precision == "fp16" else torch.bfloat16
    return None


def _compilation(model: nn.Module, handle: Handle | None, is_traced: bool) -> Compilation | None:
    """None unless a graph has really been made."""
    if handle and handle.compiler.calls:
        return handle.compiler.observe(None)
    if not compiled.graphs_so_far():
        return None
    if parts := compiled.compiled_parts(model):
        whole = any(unwrapped(part) is unwrapped(model) for part in parts)
        return compiled.observe(next(iter(parts.values())), "model" if whole else "block")
    return compiled.observe(compiled.likely_backend(), "model") if is_traced else None


def _checkpointing(model: nn.Module, twin: nn.Module, handle: Handle | None) -> tuple[str, float]:
    """It sees transformers' flag and torch's wrapper, but no `checkpoint` in a model's own code."""
    if handle and handle.workload.config.checkpointing != "none":
        return handle.workload.config.checkpointing, handle.workload.config.checkpoint_share
    if any(vars(part).get("gradient_checkpointing") is True for part in model.modules()):
        return "full", 1.0
    wrappers = [part for part in model.modules() if stock_class(part).__name__ == "CheckpointWrapper"]
    if not wrappers:
        return "none", 1.0
    is_selective = any("context_fn" in getattr(part.checkpoint_fn, "keywords", ()) for part in wrappers)
    return "selective" if is_selective else "full", min(
        1.0, len(wrappers) / (len(repeated_blocks(twin)) or 1)
    )
