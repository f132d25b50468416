"""parallel.expert: each rank holds some of the stacked experts, and tokens travel to theirs by all-to-all."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from distbench.models.cuts import Cut, add_cut, cut_by, own_cuts
from distbench.models.linears import routed_experts
from distbench.models.names import plan_pattern
from distbench.parallel.collectives import exchange
from distbench.parallel.mesh import EXPERT, Line

UNIT = "expert_unit"  # the child of a block that holds its experts a second time
_STACKED = "grouped_gemm"  # the style of transformers' plan for a parameter that has a part for each expert


def planned_experts(module: nn.Module) -> dict[str, list[str]]:
    """The names of the stacked parameters by the path of their module, as the model's plan has them."""
    plan = getattr(module, "_ep_plan", None) or {}
    patterns = [plan_pattern(pattern) for pattern, style in plan.items() if style == _STACKED]
    found = {}
    for path in routed_experts(module):
        names = [name for name, _ in module.get_submodule(path).named_parameters()]
        if stacked := [name for name in names if any(each.fullmatch(f"{path}.{name}") for each in patterns)]:
            found[path] = stacked
    return found


def apply(module: nn.Module, line: Line) -> None:
    for path, names in planned_experts(module).items():
        experts: Any = module.get_submodule(path)
        cut = Cut(EXPERT, 0, experts.num_experts, line.size, line.index)
        for owner, _, attribute in (name.rpartition(".") for name in names):
            add_cut(experts.get_submodule(owner), attribute, cut)
        experts.forward = _dispatching(experts, line)
        experts.num_experts //= line.size


def _dispatching(experts: Any, line: Line) -> Callable[..., Tensor]:
    run_own, count, own_count = experts.forward, experts.num_experts, experts.num_experts // line.size

    @wraps(run_own)
    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, chosen, weights = (*args, *kwargs.values())
        top_k, wanted = chosen.shape[-1], chosen.flatten()
        order = wanted.argsort()
        for_experts = wanted.new_zeros(count).scatter_add(0, wanted, torch.ones_like(wanted))
        from_ranks = exchange(for_experts, line)  # by rank, and then by own expert
        # The one wait for the device: a collective takes its sizes from the host.
        sizes = torch.cat([for_experts, from_ranks]).view(2 * line.size, -1).sum(1).tolist()
        sending, receiving = sizes[: line.size], sizes[line.size :]
        tokens = exchange(hidden[order // top_k], line, sending, receiving)
        rows = tokens.shape[0]
        own = torch.arange(own_count, device=hidden.device).repeat(line.size)
        own = own.repeat_interleave(from_ranks, output_size=rows).unsqueeze(-1)
        if not torch.compiler.is_compiling() and not rows:
            # transformers' eager code takes no empty batch. FSDP still needs a gradient of each weight.
            answers = tokens + sum(weight[:0].sum() for weight in experts.parameters())
        else:
            answers = run_own(tokens, own, torch.ones_like(own, dtype=hidden.dtype))
        answers = exchange(answers.to(tokens.dtype), line, receiving, sending)
        answers = torch.empty_like(answers).index_copy_(0, order, answers).unflatten(0, (-1, top_k))
        return (answers * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    return forward


class ExpertUnit(nn.Module):
    """An FSDP unit for experts, whose shards lie on other ranks than those of the block around them.

    It is called around the whole block. Hooks on the experts themselves would break the block's graph.
    """

    def __init__(self, experts: list[nn.Module], run_block: Callable[..., Any]) -> None:
        super().__init__()
        self.experts, self._run_block = nn.ModuleList(experts), run_block

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_block(*args, **kwargs)

    def stacks(self) -> set[nn.Parameter]:
        return {part._parameters[name] for part in self.experts for name in _cut_names(part)}  # type: ignore[misc]


def add_units(module: nn.Module, blocks: list[str]) -> dict[str, ExpertUnit]:
    """Gives one to each block with experts that are shared out. Returns them by the block's path."""
    units = {}
    for path in blocks:
        block = module.get_submodule(path)
        if experts := [part for part in block.modules() if _cut_names(part)]:
            units[path] = ExpertUnit(experts, block.forward)
            block.add_module(UNIT, units[path])
            block.forward = wraps(block.forward)(lambda *a, _unit=units[path], **k: _unit(*a, **k))
    return units


def _cut_names(part: nn.Module) -> set[str]:
    return cut_by(EXPERT, own_cuts(part))
