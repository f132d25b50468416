"""The FLOPs of a user's step, counted as a run counts them, on a copy of the model that has no weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distbench.measure.counting import OpCounter
from distbench.models.weights import names_of_parameters
from distbench.recording.faults import Uncounted
from distbench.recording.work import Work
from distbench.runtime.nested import map_tensors, tensors_in
from distbench.runtime.weightless import Weightless
from distbench.transforms.attention import use_plain_attention

_MOST_COUNTED = 4  # calls of different shapes, each of which takes seconds at 70B


@dataclass
class Call:
    args: Any
    kwargs: dict[str, Any]
    trains: bool
    times: int = 1


@dataclass
class Calls:
    """Those of the model in one step."""

    device_type: str
    by_shape: dict[Any, Call] = field(default_factory=dict)
    count: int = 0
    autocast: torch.dtype | None = None

    def see(self, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        self.count += 1
        if torch.is_autocast_enabled(self.device_type):
            self.autocast = torch.get_autocast_dtype(self.device_type)
        key = torch.is_grad_enabled(), *(each.shape for each in tensors_in((args, kwargs)))
        if key in self.by_shape:
            self.by_shape[key].times += 1
        elif len(self.by_shape) < _MOST_COUNTED:
            self.by_shape[key] = Call(args, dict(kwargs), torch.is_grad_enabled())


@dataclass(frozen=True)
class Prices:
    """In FLOPs."""

    row: float = 0  # of a model without tokens
    token: float = 0
    pair: float = 0  # of a query and a key
    others: float = 0  # the other inputs of a row. If a step has more or fewer, these prices do not hold
    is_mixed: bool = False  # much of the work is not that of the tokens, so neither do they with padding


def find_prices(twin: Any, calls: Calls, batches: list[Any], works: list[Work | None]) -> Prices:
    known, counted = [work for work in works if work], list(calls.by_shape.values())
    if not works or len(known) < len(works):
        raise Uncounted("the batch that step() was given holds no tensors")
    if not counted and isinstance(batches[0], Mapping):  # as inside a compiled step
        counted, known = [Call((), dict(batches[0]), True)], known[:1]
    elif calls.count == len(works):
        counted, known = [Call(counted[0].args, counted[0].kwargs, counted[0].trains)], known[:1]
    elif not counted or sum(call.times for call in counted) < calls.count:
        raise Uncounted(f"the first step called the model {calls.count} times for {len(works)} batch(es)")
    mode = _without_weights(twin)
    kinds = [[call.times * flops for flops in _count(twin, call, mode)] for call in counted]
    total, of_tokens, of_pairs = map(sum, zip(*kinds, strict=True))
    rows, others = sum(work.rows for work in known), sum(work.others for work in known)
    if not total:
        raise Uncounted("the model has no matrix products")
    if not all(work.length for work in known):
        return Prices(row=total / rows, others=others / rows)
    return Prices(
        token=of_tokens / sum(work.rows * work.length for work in known),
        pair=of_pairs / sum(work.rows * work.length**2 for work in known),
        others=others / rows,
        is_mixed=bool(others or getattr(getattr(twin, "config", None), "is_encoder_decoder", False)),
    )


def _without_weights(twin: Any) -> Weightless:
    mode = Weightless()
    for weight, names in names_of_parameters(twin).items():
        with mode.fake:
            dtype = torch.float32 if weight.is_floating_point() else weight.dtype
            fake = nn.Parameter(torch.empty(weight.shape, dtype=dtype), weight.requires_grad)
        for path, _, name in (each.rpartition(".") for each in names):
            twin.get_submodule(path)._parameters[name] = fake
    for part in twin.modules():
        part._buffers.update({name: map_tensors(each, _in_fp32) for name, each in part._buffers.items()})
        if vars(part).get("gradient_checkpointing"):
            part.gradient_checkpointing = False
        if hasattr(type(part), "set_attn_implementation"):
            use_plain_attention(part)
    return mode


def _in_fp32(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def _count(twin: nn.Module, call: Call, mode: Weightless) -> tuple[float, float, float]:
    """All FLOPs, those that grow with the tokens, and those of attention."""
    args, kwargs = map_tensors((call.args, call.kwargs), _in_fp32)
    counter = OpCounter(twin)
    with mode, torch.set_grad_enabled(call.trains):
        with counter.watch("forward"):
            output = twin(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        ends = [each.sum() for each in tensors_in(output if loss is None else loss) if each.requires_grad]
        with counter.watch("backward") if ends else nullcontext():
            torch.autograd.backward(ends)
    return counter.flops, *counter.flops_by_kind()
