"""The name and the arguments of an operator, as a dispatch mode sees it, and one that only a mode reads."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("distbench::count_flops", mutates_args=[])
def count_flops(left: Tensor, right: Tensor, flops: int) -> Tensor:
    """Does nothing. It adds to the FLOPs that the model is counted for, as a product of these two would."""
    return left.new_empty(0)


count_flops.register_fake(lambda left, right, flops: left.new_empty(0))


def name_of(func: Any) -> str:
    return func.overloadpacket.__name__


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((entry.name for entry in func._schema.arguments), args, strict=False)) | kwargs
