"""Lets a model that was made for the benchmark's step take every call that its stock class does."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from distbench.compile.compiler import dynamo_settings
from distbench.data.draws import text_config
from distbench.errors import BadInput
from distbench.live.evaluating import leave_no_trace
from distbench.live.gradients import completing_gradients
from distbench.live.handle import Handle
from distbench.live.saving import digest
from distbench.models.layout import is_encoder_decoder
from distbench.parallel.collectives import gather, gather_columns
from distbench.parallel.mesh import CONTEXT, EXPERT, TENSOR
from distbench.parallel.vocabulary import vocabulary_of
from distbench.runtime.nested import map_tensors, tensors_in
from distbench.runtime.precision import cast
from distbench.workload.workload import Workload

Forward = Callable[..., Any]
_STOCK_LABELS = "labels_for_the_stock_loss"


def _has_own_loss(workload: Workload) -> bool:
    return "chunked_loss" in workload.recipe.levers or workload.split.head is not None


def take_stock_labels(model: Any, workload: Workload) -> Forward:
    """Goes inside all transforms, which take `labels` for distbench's loss. Returns the stock forward."""
    stock = model.forward

    @wraps(stock)
    def forward(**inputs: Any) -> Any:
        if _STOCK_LABELS in inputs:
            inputs["labels"] = inputs.pop(_STOCK_LABELS)
        return stock(**inputs)

    if _has_own_loss(workload):
        model.forward = forward
    return stock


def take_any_call(model: Any, handle: Handle, stock: Forward) -> nn.Module:
    """Goes around all transforms. Returns the module that the user calls."""
    workload, forward = handle.workload, model.forward
    if _has_own_loss(workload):
        forward = _choosing_the_loss(forward, model, handle)
    if {TENSOR, EXPERT} & set(workload.split.axes):
        forward = completing_gradients(forward, model, workload)
    if workload.config.parallel.ranks_a_batch > 1:
        forward = _checking_batches(forward, workload)
    forward = _as_in_a_step(forward, model, handle, stock)
    if isinstance(handle.wrapper, DistributedDataParallel):
        forward = _through_ddp(forward, model, handle.wrapper)
    model.forward = wraps(stock)(forward)  # transformers reads the signature
    if hasattr(model, "generate"):
        _keep_generating(model, handle)
    if workload.strategy.shards:
        leave_no_trace(handle.wrapper, partial(workload.strategy.reshard, handle.wrapper))
    return model if isinstance(handle.wrapper, DistributedDataParallel) else handle.wrapper


@contextmanager
def _compiled_if(trains: bool, handle: Handle) -> Iterator[None]:
    """Evaluation and generation bring shapes of their own, and each would compile every block again."""
    config, compiler = handle.workload.config, handle.compiler
    blocks, before = len(handle.workload.layout.blocks), compiler.in_compiled_arm
    compiler.in_compiled_arm = trains
    try:
        if trains and config.compile.name != "none":
            with dynamo_settings(
                config.compile, blocks, config.model.eager_random, config.parallel.expert > 1
            ):
                yield
        else:
            yield
    finally:
        compiler.in_compiled_arm = before


def _on_arguments(change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """A subclass of dict stays as it is, such as the output of an encoder that `generate` hands back."""

    def changed(value: Any) -> Any:
        return value if isinstance(value, dict) and type(value) is not dict else map_tensors(value, change)

    return tuple(map(changed, args)), {key: changed(value) for key, value in kwargs.items()}


def _as_in_a_step(forward: Forward, model: nn.Module, handle: Handle, stock: Forward) -> Forward:
    workload = handle.workload
    names = list(inspect.signature(stock).parameters)
    by_name = _has_own_loss(workload)
    settings = getattr(model, "config", None)
    passes_it_on = workload.batches.kind == "causal_lm" or hasattr(model, "get_base_model")  # as peft does
    caches = "use_cache" in names or (passes_it_on and hasattr(text_config(settings), "use_cache"))

    def placed(tensor: Tensor) -> Tensor:
        return cast(tensor.to(workload.device), workload.precision.weights)

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _on_arguments(placed, args, kwargs)
        if by_name:
            args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
        trains = torch.is_grad_enabled()
        # A cache would hold every key and value, and a checkpointed block would write to it twice.
        wants_none = trains or CONTEXT in workload.split.axes
        if (
            caches
            and wants_none
            and kwargs.get("use_cache") is None
            and kwargs.get("past_key_values") is None
        ):
            kwargs["use_cache"] = False
        with _compiled_if(trains, handle), workload.precision.autocast(workload.device):
            return forward(*args, **kwargs)

    return run


def _choosing_the_loss(forward: Forward, model: Any, handle: Handle) -> Forward:
    """A plain training call takes distbench's loss. Any other gets whole logits, and the model's own loss."""
    from transformers.modeling_outputs import CausalLMOutput

    workload = handle.workload
    head = model.get_submodule(workload.split.head or workload.recipe.head)
    mesh, axes, whole = workload.strategy.mesh, workload.split.axes, [True]
    divides = workload.split.head is None and workload.batches.kind == "causal_lm"

    def wants_only_the_loss(inputs: dict[str, Any]) -> bool:
        asks = (value for key, value in inputs.items() if key.startswith("output_") or key == "use_cache")
        others = (inputs.get("shift_labels"), None if divides else inputs.get("num_items_in_batch"))
        keeps = inputs.get("logits_to_keep", 0)
        plain = inputs.get("return_dict") is not False and isinstance(keeps, int) and not keeps
        return plain and not any(asks) and all(each is None for each in others)

    def join(_head: nn.Module, _inputs: Any, logits: Tensor) -> Tensor:
        if whole[0] and columns:
            logits = gather_columns(logits, columns.line, head.out_features)
        return gather(logits, stretch, 1) if whole[0] and stretch else logits

    if workload.split.head:
        columns = vocabulary_of(head, mesh.line(TENSOR) if TENSOR in axes else None)
        stretch = mesh.line(CONTEXT) if CONTEXT in axes else None
        head.register_forward_hook(join, prepend=True)

    def run(**inputs: Any) -> Any:
        labels, trains = inputs.pop("labels", None), torch.is_grad_enabled()
        if (
            labels is not None
            and trains
            and wants_only_the_loss(inputs)
            and _feeds_decoder(model, inputs, labels)
        ):
            whole[0], handle.took_own_loss = False, True
            try:
                return CausalLMOutput(loss=forward(labels=labels, **inputs)["loss"])
            finally:
                whole[0] = True
        if trains and isinstance(head, FSDPModule):  # which only the chunked loss can do without
            head.set_unshard_in_backward(True)
        if CONTEXT in axes:  # or each rank would keep the last of its own stretch
            inputs.pop("logits_to_keep", None)
        return forward(**inputs, **({} if labels is None else {_STOCK_LABELS: labels}))

    return run


def _feeds_decoder(model: Any, inputs: dict[str, Any], labels: Tensor) -> bool:
    """A decoder reads the labels, which distbench's loss keeps from it. False if it cannot be given them."""
    given = (inputs.get(key) for key in ("decoder_input_ids", "decoder_inputs_embeds"))
    if not is_encoder_decoder(model) or any(each is not None for each in given):
        return True
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        inputs["decoder_input_ids"] = shift(labels=labels)
    return shift is not None


def _checking_batches(forward: Forward, workload: Workload) -> Forward:
    """Ranks that work on one batch would otherwise mix several without any error."""
    mesh, multiple, checked = workload.strategy.mesh, workload.split.length_multiple, [False]

    def run(*args: Any, **kwargs: Any) -> Any:
        tokens = kwargs.get("input_ids", next(tensors_in((args, kwargs)), None))
        if CONTEXT in workload.split.axes and kwargs.get("use_cache"):
            raise BadInput("parallel.context has no KV cache; generate from the saved weights instead")
        if tokens is not None and tokens.dim() > 1 and tokens.shape[1] % multiple:
            raise BadInput(
                f"these ranks share out each row, so its length of {tokens.shape[1]} must be a multiple of "
                f"{multiple}; pad it, or with parallel.tensor alone use parallel.sequence=false"
            )
        if not checked[0] and tokens is not None:
            seen = set(mesh.ranks.gather((mesh.dp_rank, digest(tokens.tolist()))))
            if len(seen) > mesh.dp_size:
                raise BadInput(
                    "tensor and context ranks must take the same batch; "
                    "split your data by distbench.data_rank(model), and not by the rank"
                )
            checked[0] = True
        return forward(*args, **kwargs)

    return run


class _Shell(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self.forward = model, forward


def _through_ddp(forward: Forward, model: nn.Module, ddp: DistributedDataParallel) -> Forward:
    """The model calls DDP and not the other way round, so that it keeps its class, methods and names."""
    ddp.module = _Shell(model, forward)
    vars(model)["no_sync"] = ddp.no_sync
    return lambda *args, **kwargs: (ddp if torch.is_grad_enabled() else forward)(*args, **kwargs)


def _keep_generating(model: Any, handle: Handle) -> None:
    """`generate` calls an encoder, or peft's base model, past the forward of the root."""
    stock, workload = model.generate, handle.workload

    def generate(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _on_arguments(partial(Tensor.to, device=workload.device), args, kwargs)
        with _compiled_if(False, handle), workload.precision.autocast(workload.device):
            return stock(*args, **kwargs)

    model.generate = wraps(stock)(generate)
    register_fsdp_forward_method(model, "generate")  # which leaves any other model alone
