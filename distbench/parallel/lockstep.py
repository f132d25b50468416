"""Finds ranks that use different parameters, which FSDP and DDP both take to be the same on all.

Left alone, FSDP2 pairs one rank's collective with another collective of its peer. That gives wrong values
if their sizes happen to match, and otherwise an abort or a hang. The private APIs for this are here alone.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.nn.parallel import DistributedDataParallel

from distbench.errors import FIND_UNUSED, UNUSED_UNDER_DDP, ModelFault
from distbench.parallel.state import restore_state, save_state
from distbench.parallel.strategy import CAN_REDUCE_UNUSED
from distbench.runtime.ranks import Ranks

_ADVICE = FIND_UNUSED if CAN_REDUCE_UNUSED else "parallel=ddp"
PROBED_BATCHES = 16  # a run with the default steps draws 12
_MOST_NAMES = 3


@contextmanager
def in_lockstep(model: nn.Module, ranks: Ranks, passes: float = math.inf) -> Iterator[None]:
    """Has the ranks compare each collective of FSDP2 before they enter it, in the first forward `passes`.

    It is too slow for a timed step.
    """
    if not isinstance(model, FSDPModule) or ranks.world_size == 1:
        yield
        return
    unit_of = {
        f"{path}.{name}".lstrip("."): path or "the root"
        for path, unit in model.named_modules()
        if isinstance(unit, FSDPModule)
        for name, _ in model.get_submodule(path).named_parameters()
    }

    def agree(action: str, names: list[str]) -> None:
        if passes <= 0:
            return
        own = action, unit_of.get(names[0], names[0]) if names else ""
        # A checksum first, since the names of a unit from hundreds of ranks are megabytes.
        with torch._C.DisableTorchFunction():  # what watches the pass must not take this for the model's
            if len(set(ranks.gather(checksum((own, names))))) == 1:
                return
        steps, used = zip(*ranks.gather((own, names)), strict=True)
        if len(set(steps)) == 1:
            raise _different_parameters([set(names) for names in used])
        other = next(rank for rank, step in enumerate(steps) if step != steps[0])
        first, second = (" ".join(steps[rank]).strip() for rank in (0, other))
        raise ModelFault(
            f"the ranks run different FSDP units: rank 0 {first} while rank {other} {second}. Name in "
            "model.wrap only classes that every rank runs alike, or use model.wrap=root; "
            f"training then also needs {_ADVICE}"
        )

    def guarded(name: str, action: str) -> Any:
        collective = getattr(_fsdp_param_group, name)

        def run(parameters: list[Any], *args: Any, **kwargs: Any) -> Any:
            agree(action, [parameter._param_fqn for parameter in parameters])
            return collective(parameters, *args, **kwargs)

        return mock.patch.object(_fsdp_param_group, name, run)

    def finish_pass(*_: Any) -> None:
        nonlocal passes
        agree("has finished forward", [])
        passes -= 1

    with ExitStack() as stack:
        stack.enter_context(guarded("foreach_all_gather", "gathers"))
        stack.enter_context(guarded("foreach_reduce", "reduces the gradients of"))
        stack.enter_context(model.register_forward_hook(finish_pass))
        yield
        agree("has finished the step", [])


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def count_updates(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, float]:
    """How often each shard of FSDP2 was updated, which is how often this rank had a gradient for it.

    AdamW counts that anyway, so reading it between steps costs a step nothing. SGD keeps no count.
    """
    if not isinstance(model, FSDPModule) or optimizer is None:
        return {}
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    steps = {name: state["step"] for name, state in states.items() if "step" in state}
    return dict(zip(steps, torch.stack([*steps.values()]).tolist(), strict=True)) if steps else {}


def different_updates(updates: list[dict[str, float]]) -> ModelFault:
    """The error for ranks whose `count_updates` differ."""
    most = {name: max(counts.get(name, 0) for counts in updates) for counts in updates for name in counts}
    return _different_parameters([{name for name in own if own[name] == most[name]} for own in updates])


def _different_parameters(used: list[set[str]]) -> ModelFault:
    other = next(rank for rank, names in enumerate(used) if names != used[0])
    sides = [(0, used[0] - used[other]), (other, used[other] - used[0])]
    told = [f"rank {rank} has gradients for {_some(names)}" for rank, names in sides if names]
    return ModelFault(
        f"the ranks use different parameters, whose gradients FSDP would mix up: of ranks 0 and {other}, "
        f"only {', and only '.join(told)}. Use {_ADVICE}"
    )


def _some(names: set[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(sorted(names)[:_MOST_NAMES]) + more


def check_reduced(model: nn.Module) -> None:
    """DDP itself speaks only in the next step, which never comes if a peer still waits for this one."""
    if isinstance(model, DistributedDataParallel):
        try:
            model._check_reducer_finalized()
        except RuntimeError as error:
            raise ModelFault(UNUSED_UNDER_DDP) from error


def has_unused_parameters(
    module: nn.Module, loss_of: Callable[[Any], Tensor], batches: Iterator[Any]
) -> bool:
    """Whether one of the first batches leaves out a trainable parameter. The state stays as it is."""
    state = save_state(module)
    loss = loss_of(next(batches))
    reached = _leaves(loss)
    # Only backward finds the parameters inside a reentrant checkpoint. Later passes need only be alike.
    loss.backward()
    unused = any(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    module.zero_grad()
    reached &= set(module.parameters())
    later = islice(batches, PROBED_BATCHES - 1)
    unused = unused or any(not reached <= _leaves(loss_of(batch)) for batch in later)
    restore_state(module, state)
    return unused


def _leaves(loss: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
