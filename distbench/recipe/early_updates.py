"""The optimizer's step for each FSDP unit as soon as backward has reduced that unit's gradients."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer


class EarlyUpdates:
    """FSDP calls the hooks on the stream of its reductions, so on a GPU a step runs beside backward."""

    def __init__(
        self, optimizer: Optimizer, weights: Mapping[str, Tensor], units: Mapping[str, nn.Module]
    ) -> None:
        self._optimizer = optimizer
        self._group_of = {weight: group for group in optimizer.param_groups for weight in group["params"]}
        self.by_unit: dict[nn.Module, list[Tensor]] = defaultdict(list)
        for name, weight in weights.items():
            while name not in units:
                name = name.rpartition(".")[0]
            self.by_unit[units[name]].append(weight)
        self._done: set[Tensor] = set()

    @contextmanager
    def during(self, keep_gradients: bool = False) -> Iterator[None]:
        """Goes around one forward and one backward pass."""
        calls, arrived = Counter[nn.Module](), Counter[nn.Module]()

        def on_gradient(unit: nn.Module, _weight: Tensor) -> None:
            arrived[unit] += 1
            # A unit that ran twice is reduced twice, and its weights are needed again after the first time.
            if calls[unit] == 1 and arrived[unit] == len(weights := self.by_unit[unit]):
                self._step(weights)
                self._done.update(weights)
                for weight in () if keep_gradients else weights:
                    weight.grad = None

        with ExitStack() as stack:
            for unit, weights in self.by_unit.items():
                stack.enter_context(unit.register_forward_pre_hook(lambda unit, _: calls.update([unit])))
                for weight in weights:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(partial(on_gradient, unit)))
            yield

    def finish(self) -> None:
        """Steps the units that are left, since they ran twice or left a weight without a gradient."""
        if left := [w for weights in self.by_unit.values() for w in weights if w not in self._done]:
            self._step(left)
        self._done.clear()

    def _step(self, weights: Collection[Tensor]) -> None:
        groups = self._optimizer.param_groups
        everything = [group["params"] for group in groups]
        for group in groups:
            group["params"] = [weight for weight in weights if self._group_of[weight] is group]
        try:
            self._optimizer.step()
        finally:
            for group, own in zip(groups, everything, strict=True):
                group["params"] = own
