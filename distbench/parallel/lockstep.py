"""Finds ranks that use different parameters, which FSDP2 takes to be the same on all.

Left alone, it pairs one rank's collective with another collective of its peer. That gives wrong values
if their sizes happen to match, and otherwise an abort or a hang. The private APIs for this are here alone.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

from distbench.errors import FIND_UNUSED, ModelFault
from distbench.runtime.ranks import Ranks

CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
_ADVICE = FIND_UNUSED if CAN_REDUCE_UNUSED else "parallel=ddp"
_MOST_NAMES = 3


@contextmanager
def in_lockstep(model: nn.Module, ranks: Ranks, passes: float = math.inf) -> Iterator[None]:
    """Has the ranks compare each collective of FSDP2 before they enter it, in the first forward `passes`.

    It is too slow for a timed step.
    """
    if ranks.world_size == 1:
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
            if len(set(ranks.gather(_checksum((own, names))))) == 1:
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


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def check_updates(model: nn.Module, optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
    """Raises ModelFault unless all ranks have updated each shard as often, and so had the same gradients.

    AdamW counts that anyway, so reading it between steps costs a step nothing. SGD keeps no count.
    """
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    steps = {name: state["step"] for name, state in states.items() if "step" in state}
    own = dict(zip(steps, torch.stack([*steps.values()]).tolist(), strict=True)) if steps else {}
    if len(set(ranks.gather(_checksum(own)))) > 1:
        updates = ranks.gather(own)
        most = {name: max(counts.get(name, 0) for counts in updates) for counts in updates for name in counts}
        raise _different_parameters([{name for name in each if each[name] == most[name]} for each in updates])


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
