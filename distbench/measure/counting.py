"""Counts the matrix-product FLOPs and the communicated bytes of whatever runs, op by op."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode

from distbench.measure.experts import DenseExperts
from distbench.measure.opaque_kernels import OpaqueKernels
from distbench.measure.products import Product, attention_kernel, op_flops
from distbench.measure.repeats import Repeats
from distbench.measure.windows import Windows
from distbench.parallel.mesh import CONTEXT, EXPERT, REPLICATE, SHARD, SHARDS, TENSOR, Mesh, axis_of
from distbench.runtime.nested import tensors_in
from distbench.runtime.operators import name_of

COLLECTIVES = {
    "allgather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
}
Traffic = Counter[tuple[str, str]]  # bytes by the line of the mesh and the collective


class OpCounter(TorchDispatchMode):
    """Unlike torch's FlopCounterMode, it sees CPU attention and grouped experts, and skips recomputation."""

    def __init__(self, model: nn.Module | None = None, mesh: Mesh | None = None) -> None:
        super().__init__()
        self.traffic: Traffic = Counter()
        self._mesh = mesh
        self._repeats = Repeats(model) if model and mesh and mesh.coordinate(TENSOR) else None
        self.attention_kernels: set[str] = set()
        self.experts, self.windows = DenseExperts(model), Windows()
        self._kernels = OpaqueKernels(model, self._is_repeat)
        self._products: list[Product] = []
        self._unlabelled: tuple[Product, Tensor] | None = None
        self._in_backward = False

    @property
    def collective_bytes(self) -> dict[str, int]:
        return by_collective(self.traffic)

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
        repeats = self._repeats.following() if self._repeats else nullcontext()
        with self.experts.following_modules(), _unfused_transformer_layers(), kernels, repeats, self:
            yield
        self._label_node()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a fake tensor is asked for its device before it has its autograd node
            return func(*args, **kwargs)
        if name_of(func) != "detach":  # selective checkpointing stores an output before autograd has seen it
            self._label_node()
        output = func(*args, **kwargs)
        if collective := collective_of(func):
            line = line_of(args, self._mesh)
            self.traffic[line, collective] += message_bytes(collective, args)
            if self._repeats:
                self._repeats.see_collective(collective, line, args)
            return output
        flops = op_flops(func, args, kwargs, output, only_needed=True)
        if self._in_backward and not is_recomputing():
            if flops:
                node: Any = torch._C._current_autograd_node()
                of_forward = node.metadata.get(Product) if node else None
                if not self._kernels.has_counted(node):
                    (of_forward or self._new_product()).flops += needed_in_backward(flops)
            return output
        if kernel := attention_kernel(func, args):
            self.attention_kernels.add(kernel)
        product, repeated = None, self._is_repeat((args, kwargs), output)
        if flops:
            product = Product() if repeated else self._new_product()
            product.flops = 0 if self._in_backward else flops
            self._unlabelled = product, output if isinstance(output, Tensor) else output[0]
        elif repeated and isinstance(output, Tensor) and name_of(func) != "detach":
            self._unlabelled = Product(), output  # its gradient may take products, as that of a solve does
        self.experts.see(func, args, output, product, flops)
        self.windows.see(func, args, kwargs, output, product)
        return output

    def _is_repeat(self, inputs: Any, output: Any) -> bool:
        return self._repeats is not None and self._repeats.see(inputs, output)

    def _new_product(self) -> Product:
        self._products.append(Product())
        return self._products[-1]

    def _label_node(self) -> None:
        """Lets backward find the last product. Its autograd node exists only once the operator returns."""
        if self._unlabelled:
            (product, output), self._unlabelled = self._unlabelled, None
            if output.grad_fn:
                output.grad_fn.metadata[Product] = product  # type: ignore[index]


def is_recomputing() -> bool:
    """Backward runs with gradients off, except while it recomputes.

    An autograd.Function switches them off for its own forward too, but then also those of forward mode.
    """
    return torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()


def needed_in_backward(flops: int) -> int:
    """torchao's float8 product takes both its gradients, which are equal work, even for a frozen weight."""
    node: Any = torch._C._current_autograd_node()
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


def line_of(args: Any, mesh: Mesh | None) -> str:
    """Of a collective. One without a group is FSDP's, through shared memory."""
    group = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    return mesh.name_of(ProcessGroup.unbox(group).group_name) if mesh and group is not None else SHARDS


def message_bytes(collective: str, args: Any) -> int:
    """The whole tensor, and for an all-to-all what this rank hands in."""
    return tensor_bytes(args[1]) if collective == "all_to_all" else max(map(tensor_bytes, args))


def by_collective(traffic: Traffic) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for (_, collective), size in traffic.items():
        totals[collective] += size
    return dict(+totals)


def by_axis(traffic: Traffic) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for (line, _), size in traffic.items():
        totals[axis_of(line)] += size
    return {axis: totals[axis] for axis in (REPLICATE, SHARD, CONTEXT, TENSOR, EXPERT) if totals[axis]}


def tensor_bytes(argument: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(argument))
