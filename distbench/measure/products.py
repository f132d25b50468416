"""The FLOPs of one operator. A multiply-add is two, and a bias is none."""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from distbench.runtime.fake import FakeTensor
from distbench.runtime.operators import name_of
from distbench.runtime.packed_attention import kernel_for

# Where the two factors stand among the arguments. torch's formulas know neither `out` nor in-place forms.
_FIRST_FACTOR = dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), 0) | dict.fromkeys(
    ("addmm", "_addmm_activation", "baddbmm", "addbmm", "addmv"), 1
)


@dataclass
class Product:
    """One operator of the forward pass, together with its gradients."""

    flops: int = 0
    active: Fraction = Fraction(1)  # the share that routed experts need
    visible: Fraction = Fraction(1)  # the share of the keys that lies in a query's window
    scored: Fraction | None = None  # for attention alone: the share of its rows' pairs that `flops` is for


def is_attention(func: Any) -> bool:
    return name_of(func).startswith("_scaled_dot_product")


def is_packed(func: Any) -> bool:
    return is_attention(func) and func.namespace == "distbench"


def scored_share(func: Any, args: Any) -> Fraction:
    """The share of each row's pairs of a query and a key that lie within one example."""
    backward = name_of(func).endswith("backward")
    if not is_packed(func) or isinstance(bounds := args[backward + 3], FakeTensor):
        return Fraction(1)
    rows, _, length, _ = args[backward].shape
    return Fraction(sum((end - start) ** 2 for start, end in pairwise(bounds.tolist())), rows * length**2)


def attention_kernel(func: Any, args: Any) -> str | None:
    """Which back end of scaled_dot_product_attention the operator belongs to, in torch's own words."""
    if name_of(func) == "_safe_softmax":  # all that tells the math back end from other products
        return "math"
    if is_packed(func):
        return f"packed {kernel_for(args[0], args[1], args[2], args[7])}"
    return name_of(func).removeprefix("_scaled_dot_product_").split("_")[0] if is_attention(func) else None


def factors(func: Any, args: Any) -> tuple[Tensor, ...]:
    """The two sides of a plain or batched matrix product, and nothing for any other operator."""
    first = _FIRST_FACTOR.get(name_of(func).removesuffix("_"))
    return () if first is None else tuple(args[first : first + 2])


def op_flops(func: Any, args: Any, kwargs: Any, output: Any, only_needed: bool = False) -> int:
    """What the operator executes. `only_needed` leaves out gradients that a fused kernel makes unasked."""
    name = name_of(func)

    def wanted(tensor: Tensor) -> bool:
        return tensor.requires_grad or not only_needed

    if name == "count_flops":
        return args[2] if only_needed else 0
    if pair := factors(func, args):
        left, right = pair
        return 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
    if is_attention(func):
        backward = name.endswith("backward")
        query, key, value = args[backward : backward + 3]
        pairs = int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * scored_share(func, args))
        scoring, mixing = pairs * query.shape[-1], pairs * value.shape[-1]
        if not backward:
            return scoring + mixing
        return attention_gradient_flops(scoring, mixing, wanted(query), wanted(key), wanted(value))
    if "grouped_mm" in name:
        # Each row meets one expert. In backward the rows are the inner dimension instead.
        left, right = args[:2]
        elements = left.numel() // len(left) if left.dim() > right.dim() else left.numel()
        products = wanted(left) + wanted(right) if name.endswith("backward") else 1
        return products * 2 * elements * right.shape[-1]
    if name in ("convolution", "_convolution"):
        return _convolution_flops(args[0], args[1], output, transposed=args[6])
    if name == "convolution_backward":  # torch's formula for the weight's gradient ignores groups
        of_input, of_weight, _ = args[10]
        return (of_input + of_weight) * _convolution_flops(args[1], args[2], args[0], transposed=args[7])
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=output) if formula else 0


def attention_gradient_flops(scoring: int, mixing: int, query: bool, key: bool, value: bool) -> int:
    """For the inputs that are true. The kernels' backward also redoes the scores, which is recomputation."""
    return (query + key) * scoring + ((query or key) + value) * mixing


def _convolution_flops(source: Tensor, weight: Tensor, output: Tensor, transposed: bool) -> int:
    """Each output element meets one filter, which spans its group alone. Transposed, each input does."""
    return 2 * (source if transposed else output).numel() * math.prod(weight.shape[1:])
