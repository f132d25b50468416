"""routing=balanced: deals the tokens to the experts in turn, as published benchmarks do.

The router still runs, and its scores still weigh the experts' answers. Only its choice is overruled.
"""

from typing import Any

import torch
from torch import Tensor

from distbench.config.schema import Config
from distbench.data.packing import resolve_packing
from distbench.errors import BadInput
from distbench.models.cuts import divide
from distbench.models.linears import routed_experts
from distbench.transforms.transform import Site, Transform

FORCED = (
    "routing=balanced overrules the router, so every expert gets as many tokens; real training is less even"
)


def choose(config: Config, draft: Site) -> Transform | None:
    if config.routing != "balanced":
        return None
    if not routed_experts(draft.module):
        raise BadInput(
            f"routing=balanced needs stacked experts that are called with a router's choice, and "
            f"model={config.model.name} has none"
        )
    if (packing := resolve_packing(config)[1]) != "stream":
        raise BadInput(
            f"routing=balanced cannot be used with packing={packing}, since a token's expert would depend "
            "on where its example lies; use packing=stream"
        )
    changes = ["the tokens go to the experts in turn, whatever the router chose"]
    return Transform(_apply, ("arms", "baseline", "reference"), changes=changes, notes=[FORCED])


def _apply(site: Site) -> None:
    for path in routed_experts(site.module):
        experts: Any = site.module.get_submodule(path)
        experts.all_experts = experts.num_experts  # of which a rank may come to hold only some
        experts.register_forward_pre_hook(_deal)


def _deal(experts: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    hidden, chosen, *rest = args
    slots = torch.arange(chosen.numel(), device=chosen.device, dtype=chosen.dtype).view(chosen.shape)
    return hidden, divide(slots, experts.all_experts)[1], *rest
