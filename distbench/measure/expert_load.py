"""How unevenly the tokens of a step fall to the experts, and to the ranks that hold them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distbench.models.linears import routed_experts
from distbench.parallel.mesh import EXPERT, Mesh
from distbench.results.record import ExpertLoad
from distbench.workload.workload import Workload

_INDICES = (torch.int32, torch.int64)


@contextmanager
def recording_choices(model: nn.Module) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Keeps the choices that each set of experts is called with."""
    found: dict[nn.Module, list[Tensor]] = {model.get_submodule(path): [] for path in routed_experts(model)}

    def keep(choices: list[Tensor], _: nn.Module, args: Any, kwargs: Any) -> None:
        whole = (each for each in (*args, *kwargs.values()) if getattr(each, "dtype", None) in _INDICES)
        choices.extend(list(whole)[:1])

    with ExitStack() as stack:
        for experts, choices in found.items():
            stack.enter_context(experts.register_forward_pre_hook(partial(keep, choices), with_kwargs=True))
        yield found


def expert_load(choices: dict[Any, list[Tensor]], workload: Workload) -> ExpertLoad | None:
    """All ranks call it. A recomputed pass, or a rank that repeats another's, counts all experts again."""
    mesh, by_expert, by_rank = workload.strategy.mesh, [], []
    for experts, chosen in choices.items():
        count = experts.num_experts * mesh.size(EXPERT)
        own = torch.cat([torch.zeros(0, dtype=torch.long), *(each.flatten().cpu() for each in chosen)])
        by_expert.append(own[(own >= 0) & (own < count)].bincount(minlength=count))
        by_rank.append(torch.zeros(mesh.ranks.world_size, dtype=torch.long))
        by_rank[-1][mesh.members(EXPERT)] = by_expert[-1].view(mesh.size(EXPERT), -1).sum(1)
    if not choices or (busiest := _busiest(by_expert, mesh)) is None:
        return None
    return ExpertLoad(
        workload.config.routing, busiest, _busiest(by_rank, mesh) if mesh.size(EXPERT) > 1 else None
    )


def _busiest(by_layer: list[Tensor], mesh: Mesh) -> float | None:
    joined = torch.cat(by_layer)
    if mesh.ranks.world_size > 1:
        dist.all_reduce(joined, group=mesh.ranks.control)
    layers = (each.tolist() for each in joined.split([len(each) for each in by_layer]))
    return max((max(loads) * len(loads) / sum(loads) for loads in layers if any(loads)), default=None)
