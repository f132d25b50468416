"""Takes a user's model through `prepare` and `assemble`, as a run takes its own."""

import gc
import os
import socket
import sys
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from distbench.common.console import say
from distbench.compile.compiler import Compiler, keep_triton_local
from distbench.config.command_line import as_words, read_settings
from distbench.config.compose import load_config
from distbench.config.live_keys import LOOP_LEVERS, is_of_the_model, why_refused
from distbench.config.overrides import split_overrides
from distbench.config.schema import FOREIGN, Config
from distbench.data.kinds import find_kind
from distbench.errors import BadInput
from distbench.live import calls, saving
from distbench.live.handle import HANDLE, Handle, handle_of
from distbench.live.twin import inner_of, keeping_random_state, weightless_copy
from distbench.models.weights import Blueprint, Skeleton, names_of_parameters
from distbench.parallel.fsdp import FSDP2
from distbench.recipe.apply import tuned_process
from distbench.runtime.precision import resolve_precision
from distbench.runtime.ranks import Ranks, choose_device, join
from distbench.transforms import trainable
from distbench.workload.assemble import assemble
from distbench.workload.prepare import prepare_given
from distbench.workload.workload import Workload

M = TypeVar("M", bound=nn.Module)
_TIMEOUT_S = 1800  # torch's own for gloo. The other ranks wait that long while one loads or saves
_PROBE_LENGTH = 8
# transformers' tables of classes, in the order of preference. A model with images is probed on text.
_KINDS = {
    "SEQ_TO_SEQ_CAUSAL_LM": "seq2seq_lm",
    "SPEECH_SEQ_2_SEQ": "speech_seq2seq",
    "MASKED_LM": "masked_lm",
    "CAUSAL_LM": "causal_lm",
    "IMAGE_TEXT_TO_TEXT": "causal_lm",
}
_joined: weakref.WeakKeyDictionary[Any, dict[torch.device, Ranks]] = weakref.WeakKeyDictionary()


def parallelize(model: M, *keys: str) -> M:
    """Shards, checkpoints and compiles `model` in place as a run with these keys would, and returns it.

    Every rank calls it, and then makes its optimizer. All get the weights of rank 0, so the others may hold
    theirs on the meta device. Raises BadInput for what cannot work, and then leaves the model as it was.
    """
    config = _read_keys(keys, model)
    ranks = _ranks(config.device)
    _check_model(model, ranks)
    with keeping_random_state(ranks.device):
        workload = _prepare(model, config, ranks)
        _warn(model, workload)
        return _apply(model, workload)


def _read_keys(keys: tuple[str, ...], model: nn.Module) -> Config:
    if not isinstance(model, nn.Module):
        raise BadInput(f"parallelize takes an nn.Module first, and not a {type(model).__name__}")
    if not all(isinstance(key, str) for key in keys):
        raise BadInput(
            'parallelize takes each key as text of its own, as in "recipe=tuned", "precision=bf16"'
        )
    settings = {key.lstrip("+"): text for key, text in read_settings(keys).items()}
    for key, text in settings.items():
        is_off = key.removeprefix("tuned.") in LOOP_LEVERS and text.lower() in ("false", "null")
        if not (is_of_the_model(key) or is_off):
            if key not in ("model", "world_size", "nproc"):
                split_overrides([f"{key}={text}"], None)  # refuses a key that does not exist
            raise BadInput(why_refused(key))
    if settings.get("compile") in FOREIGN:
        raise BadInput(f"compile={settings['compile']} cannot train; use compile=inductor")
    config = load_config(
        ["model=hf", "model.hub=yours", "batch_size=2", "wandb.mode=disabled", *as_words(settings)]
    )
    named = replace(config.model, name=type(model).__name__, hub=type(model).__name__)
    return replace(
        config,
        model=named,
        seq_len=_PROBE_LENGTH * config.parallel.ranks_a_batch * (4 if config.compile.dynamic else 1),
    )


def _ranks(asked_device: str) -> Ranks:
    """Those of the user's process group, or of a new one."""
    if not dist.is_initialized():
        ranks = join(asked_device, _TIMEOUT_S)
        return _joined.setdefault(dist.group.WORLD, {}).setdefault(ranks.device, ranks)
    device = choose_device(asked_device, int(os.environ.get("LOCAL_RANK", 0)), 1)
    if device.type == "cuda":
        device = device if "LOCAL_RANK" in os.environ else torch.device("cuda", torch.cuda.current_device())
        torch.cuda.set_device(device)
    known = _joined.setdefault(dist.group.WORLD, {})
    if device not in known:
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), 1, device, dist.new_group(backend="gloo"))
        known[device] = replace(
            ranks, local_size=ranks.gather(socket.gethostname()).count(socket.gethostname())
        )
    return known[device]


def _check_model(model: nn.Module, ranks: Ranks) -> None:
    """All ranks refuse together, or the others would wait for the one that does."""
    shapes = [(name, tuple(each.shape)) for name, each in (*model.named_parameters(), *model.named_buffers())]
    problems, digests = zip(*ranks.gather((_obstacle(model, ranks), saving.digest(shapes))), strict=True)
    if problem := next(filter(None, problems), None):
        raise BadInput(problem)
    if (other := next((rank for rank, each in enumerate(digests) if each != digests[0]), None)) is not None:
        raise BadInput(
            f"ranks 0 and {other} have models with different weights or shapes; build the same on all"
        )


def _obstacle(model: nn.Module, ranks: Ranks) -> str | None:
    if handle_of(model) or any(
        inner_of(part) is not None or isinstance(part, FSDPModule) for part in model.modules()
    ):
        return "this model is sharded, wrapped or compiled already; give parallelize the plain one"
    for name, weight in model.named_parameters():
        if type(weight) is not nn.Parameter:
            return f"{name} is a {type(weight).__name__}; parallelize takes no quantised or sharded weights"
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and ranks.rank == 0:
            return f"{name} is on the meta device; rank 0 must have the weights, and hands them to the others"
    for path, part in model.named_modules():
        if any(isinstance(value, Tensor) and value.is_meta for value in vars(part).values()):
            return f"{path or 'the model'} keeps a meta tensor that is no buffer; build it on the CPU"
    return None


def _prepare(model: nn.Module, config: Config, ranks: Ranks) -> Workload:
    precision = resolve_precision(config.precision, ranks.device)
    if not config.parallel.traits.shards and precision.weights != torch.float32:
        if config.precision != "auto":
            raise BadInput(
                f"with parallel={config.parallel.name}, precision={config.precision} needs master weights in "
                "the training loop; use precision=amp, or parallel=fsdp"
            )
        config = replace(config, precision="amp")
    labelled_only = config.tuned.labelled_only  # a run asks its data, which only the user knows here
    config = replace(
        config, tuned=replace(config.tuned, labelled_only=False if config.recipe == "tuned" else None)
    )
    blueprint = Blueprint(partial(weightless_copy, model), _kind_of(model, config), needs_values=False)
    workload = prepare_given(config, ranks, blueprint)
    levers = [lever for lever in workload.recipe.levers if lever not in LOOP_LEVERS]
    if labelled_only and "chunked_loss" not in levers:
        raise BadInput("tuned.labelled_only=true needs tuned.chunked_loss")
    return replace(
        workload, recipe=replace(workload.recipe, levers=(*levers, *["labelled_only"] * bool(labelled_only)))
    )


def _kind_of(model: Any, config: Config) -> str | None:
    """That of a language model of transformers, whose loss can be probed on random tokens."""
    if "transformers" not in sys.modules:
        return None
    from transformers.models.auto import modeling_auto

    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft's
    names = {kind.__name__ for kind in type(base).__mro__}
    tables = {kind: getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values() for kind in _KINDS}
    found = (_KINDS[kind] for kind, classes in tables.items() if any(name in classes for name in names))
    kind = next(
        found,
        "causal_lm" if hasattr(base, "config") and type(base).__name__.endswith("ForCausalLM") else None,
    )
    with suppress(BadInput):  # as for a model that takes only one length
        return kind if kind and find_kind(config, kind, model) else None
    return None


def _warn(model: nn.Module, workload: Workload) -> None:
    notes, weights = list(workload.notes), set(model.parameters())
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    if any(weight in weights for group in groups for weight in group["params"]):
        notes.append("an optimizer that was made before this call holds the old weights; make it anew")
    settings = (
        vars(part.config) for part in model.modules() if hasattr(getattr(part, "config", None), "to_dict")
    )
    skips = any(
        value for each in settings for key, value in each.items() if "layerdrop" in key.replace("_", "")
    )
    if skips and workload.ranks.world_size > 1:
        notes.append("ranks that drop different layers would hang; set the config's layerdrop to 0")
    for note in notes if workload.ranks.rank == 0 else ():
        say(f"distbench: {note}")


def _apply(model: Any, workload: Workload) -> Any:
    config, ranks, layout = workload.config, workload.ranks, workload.layout
    skeleton = _from_rank_0(model, ranks)
    if trainable.changes_parameters(config):
        skeleton = trainable.apply(skeleton, trainable.choose(config, model, layout.blocks), config)
    stock, stock_forward = weightless_copy(model), calls.take_stock_labels(model, workload)
    if config.compile.name == "inductor":
        keep_triton_local()
    compiler = Compiler(config.compile, in_compiled_arm=True, any_length=True)
    wrapper = assemble(skeleton, layout, workload, compiler, probes_unused=False)
    handle = vars(model)[HANDLE] = Handle(workload, compiler, stock, wrapper)
    returned = calls.take_any_call(model, handle, stock_forward)
    if isinstance(workload.strategy, FSDP2):
        saving.keep_stock_state(model, handle)
    saving.tell_trainers(returned, handle)
    process = ExitStack()
    process.enter_context(tuned_process(workload.recipe))
    weakref.finalize(model, process.close)
    return returned


def _from_rank_0(model: nn.Module, ranks: Ranks) -> Skeleton:
    """Each weight travels when it is needed, and is let go then, so a device holds one whole at a time."""
    held = {names[0]: weight.detach() for weight, names in names_of_parameters(model).items()}
    own = {name: each.dtype for name, each in (*held.items(), *model.named_buffers())}
    dtypes = [own]
    if ranks.world_size > 1:
        dist.broadcast_object_list(dtypes, 0, ranks.control)

    def sent(name: str, value: Tensor) -> Tensor:
        if ranks.world_size == 1:
            return value
        if ranks.rank == 0:
            value = value.to(ranks.device).contiguous()
        else:
            value = torch.empty(value.shape, dtype=dtypes[0][name], device=ranks.device)
        dist.broadcast(value.view(-1).view(torch.uint8), 0)
        return value

    buffers = {buffer: sent(name, buffer) for name, buffer in model.named_buffers()}
    for part in model.modules():
        for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(part, name, buffers[buffer])
    return Skeleton(model, lambda name: sent(name, held.pop(name)))
