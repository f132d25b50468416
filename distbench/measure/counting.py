"""Counts the matrix-product FLOPs and the communicated bytes of whatever runs, op by op."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from distbench.measure.experts import DenseExperts
from distbench.measure.opaque_kernels import OpaqueKernels
from distbench.measure.products import Product, attention_kernel, name_of, op_flops
from distbench.measure.windows import Windows
from distbench.runtime.nested import tensors_in

COLLECTIVES = {"allgather": "all_gather", "reduce_scatter": "reduce_scatter", "allreduce": "all_reduce"}


class OpCounter(TorchDispatchMode):
    """Unlike torch's FlopCounterMode, it sees CPU attention and grouped experts, and skips recomputation."""

    def __init__(self, model: nn.Module | None = None) -> None:
        super().__init__()
        self.collective_bytes: Counter[str] = Counter()
        self.attention_kernels: set[str] = set()
        self.experts, self.windows = DenseExperts(model), Windows()
        self._kernels = OpaqueKernels(model)
        self._products: list[Product] = []
        self._unlabelled: tuple[Product, Tensor] | None = None
        self._in_backward = False

    @property
    def flops(self) -> int:
        """With only the active experts, and attention as if it had no mask."""
        return round(sum(product.flops * product.active for product in self._products))

    def flops_by_kind(self) -> tuple[float, float]:
        """Those that grow with the tokens, and those of attention if each row were one sequence."""
        of_tokens = sum(each.flops * each.active for each in self._products if not each.scored)
        return float(of_tokens), float(
            sum(each.flops / each.scored for each in self._products if each.scored)
        )

    @property
    def flops_with_all_experts(self) -> int:
        return sum(product.flops for product in self._products)

    @property
    def flops_within_windows(self) -> int:
        return round(sum(product.flops * product.active * product.visible for product in self._products))

    @contextmanager
    def watch(self, part: str) -> Iterator[None]:
        """Counts one part of a step."""
        if part == "optimizer":
            yield
            return
        self._in_backward = part == "backward"
        kernels = self._kernels.counting(None if self._in_backward else self._products)
        with self.experts.following_modules(), _unfused_transformer_layers(), kernels, self:
            yield
        self._label_node()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) != "detach":  # selective checkpointing stores an output before autograd has seen it
            self._label_node()
        output = func(*args, **kwargs)
        if collective := collective_of(func):
            self.collective_bytes[collective] += max(map(tensor_bytes, args))
            return output
        flops = op_flops(func, args, kwargs, output, only_needed=True)
        if self._in_backward and not _in_a_forward_pass():
            if flops:
                node: Any = torch._C._current_autograd_node()
                of_forward = node.metadata.get(Product) if node else None
                if not self._kernels.has_counted(node):
                    (of_forward or self._new_product()).flops += _needed(flops, node)
            return output
        if kernel := attention_kernel(func, args):
            self.attention_kernels.add(kernel)
        product = None
        if flops:
            product = self._new_product()
            product.flops = 0 if self._in_backward else flops
            self._unlabelled = product, output if isinstance(output, Tensor) else output[0]
        self.experts.see(func, args, output, product, flops)
        self.windows.see(func, args, kwargs, output, product)
        return output

    def _new_product(self) -> Product:
        self._products.append(Product())
        return self._products[-1]

    def _label_node(self) -> None:
        """Lets backward find the last product. Its autograd node exists only once the operator returns."""
        if self._unlabelled:
            (product, output), self._unlabelled = self._unlabelled, None
            if output.grad_fn:
                output.grad_fn.metadata[Product] = product  # type: ignore[index]


def _in_a_forward_pass() -> bool:
    """Backward runs with gradients off, except while it recomputes.

    An autograd.Function switches them off for its own forward too, but then also those of forward mode.
    """
    return torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()


def _needed(flops: int, node: Any) -> int:
    """torchao's float8 product takes both its gradients, which are equal work, even for a frozen weight."""
    is_float8 = type(node).__name__.startswith("matmul_with_hp_or_float8")
    return flops * sum(node.needs_input_grad[:2]) // 2 if is_float8 else flops


@contextmanager
def _unfused_transformer_layers() -> Iterator[None]:
    """In inference, torch's attention and encoder layers are single operators that hide their products."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def collective_of(func: Any) -> str | None:
    if func.namespace not in ("c10d", "distbench"):
        return None
    return next((name for sign, name in COLLECTIVES.items() if sign in func.__name__), None)


def tensor_bytes(argument: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(argument))
