"""Finds mixtures that choose a few experts for each token, and then run all experts on all tokens."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from distbench.measure.products import Product, factors
from distbench.runtime.operators import name_of, named_arguments


@dataclass
class _Routing:
    """A router's choice of `top_k` experts for each token."""

    tokens: int
    top_k: int
    # For each list of experts, the members that have since run on all these tokens.
    on_all: dict[nn.Module, dict[nn.Module, list[Product]]] = field(default_factory=lambda: defaultdict(dict))


@dataclass
class _Call:
    """A module's forward, while it runs."""

    module: nn.Module
    products: list[Product] = field(default_factory=list)  # its children's too
    own: list[tuple[Product, int, set[int]]] = field(default_factory=list)  # with FLOPs and factors' sizes


class DenseExperts:
    """Lowers the `active` share of their products. Experts are stacked in 3-D weights, or form a list."""

    def __init__(self, model: nn.Module | None) -> None:
        self.found: set[tuple[int, int]] = set()  # (chosen, all) of each kind of mixture
        modules = dict(model.named_modules()) if model else {}
        self._shared = {part for path, part in modules.items() if "shared_expert" in path}
        self._list_of: dict[nn.Module, Any] = {
            member: part
            for path, part in modules.items()
            if isinstance(part, nn.ModuleList | nn.ModuleDict) and "expert" in path.rpartition(".")[2].lower()
            for member in part.children()
        }
        self._routings: dict[int, _Routing] = {}  # the latest, by the number of experts
        self._calls: list[_Call] = []

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(lambda module, _: self._calls.append(_Call(module))),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def see(self, func: Any, args: Any, output: Any, product: Product | None, flops: int) -> None:
        name = name_of(func)
        if name in ("topk", "argmax") or (name == "max" and isinstance(output, tuple)):
            scores, named = args[0], named_arguments(func, args, {})
            dim = named.get("dim", -1 if name == "topk" else None)
            if dim is not None and scores.is_floating_point() and scores.dim() > 1 and scores.numel():
                experts = scores.shape[dim]
                self._routings[experts] = _Routing(scores.numel() // experts, named.get("k", 1))
        elif product and self._calls:
            self._calls[-1].products.append(product)
            self._calls[-1].own.append((product, flops, {side.numel() for side in factors(func, args)}))

    def _leave(self, module: nn.Module, inputs: Any, _output: Any) -> None:
        if not self._calls or self._calls[-1].module is not module:
            return
        call = self._calls.pop()
        if self._calls:
            self._calls[-1].products += call.products
        if self._routings and module not in self._shared:
            self._check_stacked(call)
            if module in self._list_of and inputs and isinstance(inputs[0], Tensor):
                self._check_listed(call, inputs[0].shape[:-1].numel())

    def _check_stacked(self, call: _Call) -> None:
        seen = (getattr(call.module, name) for name, _ in call.module.named_parameters(recurse=False))
        stacks = [p for p in seen if p.dim() == 3 and min(p.shape) > 1]
        for experts, routing in self._routings.items():
            sizes = [stack.numel() for stack in stacks if len(stack) == experts]
            weights = {*sizes, *(size // experts for size in sizes)}
            # The products of all tokens with a whole stack, or with one expert's part of it.
            on_all = [
                (product, flops)
                for product, flops, sides in call.own
                if any(flops == 2 * routing.tokens * size for size in sides & weights)
            ]
            if sizes and sum(flops for _, flops in on_all) >= 2 * routing.tokens * sum(sizes):
                self._discount([product for product, _ in on_all], routing.top_k, experts)

    def _check_listed(self, call: _Call, rows: int) -> None:
        members = self._list_of[call.module]
        routing = self._routings.get(len(members))
        if routing and rows == routing.tokens:
            ran = routing.on_all[members]
            ran[call.module] = call.products
            if len(ran) == len(members):
                products = [product for own in routing.on_all.pop(members).values() for product in own]
                self._discount(products, routing.top_k, len(members))

    def _discount(self, products: list[Product], top_k: int, experts: int) -> None:
        if top_k < experts:
            self.found.add((top_k, experts))
            for product in products:
                product.active = Fraction(top_k, experts)
