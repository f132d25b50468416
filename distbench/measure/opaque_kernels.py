"""Counts attention by its shapes, where transformers hands it to a kernel whose operators are unknown."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from distbench.measure.products import Product, attention_gradient_flops
from distbench.transforms.attention import WRITTEN_IN_TORCH, implementation_of


class OpaqueKernels:
    def __init__(self, model: nn.Module | None, is_repeat: Callable[[Any, Any], bool]) -> None:
        """is_repeat(inputs, output) tells whether another rank counts that call."""
        self._is_repeat = is_repeat
        found = (implementation_of(model) or "").split(", ") if model else []
        self._names = [name for name in found if name and name not in WRITTEN_IN_TORCH]
        self._nodes: list[range] = []  # of autograd, by their numbers, that the kernels have made

    @contextmanager
    def counting(self, products: list[Product] | None) -> Iterator[None]:
        """Adds each call with its gradients to `products`, unless that is None, as when it is recomputed."""
        if not self._names:
            yield
            return
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

        # What is set on this object hides what is registered with its class.
        names = [name for name in self._names if name in registry]
        for name in names:
            registry[name] = partial(self._call, registry[name], products)
        try:
            yield
        finally:
            for name in names:
                del registry[name]

    def has_counted(self, node: Any) -> bool:
        return node is not None and any(node._sequence_nr() in numbers for numbers in self._nodes)

    def _call(
        self,
        kernel: Callable[..., Any],
        products: list[Product] | None,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        first = torch.autograd._get_sequence_nr()
        with _disable_current_modes():
            output = kernel(module, query, key, value, *args, **kwargs)
        if products is not None:
            self._nodes.append(range(first, torch.autograd._get_sequence_nr()))
            pairs = 2 * math.prod(query.shape[:-1]) * key.shape[-2]
            scoring, mixing = pairs * query.shape[-1], pairs * value.shape[-1]
            wanted = query.requires_grad, key.requires_grad, value.requires_grad
            flops = scoring + mixing + attention_gradient_flops(scoring, mixing, *wanted)
            if not self._is_repeat((query, key, value), output):
                products.append(Product(flops, scored=Fraction(1)))
        return output
