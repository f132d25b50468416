"""Collectives in shared memory that read and write a unit's parameters and gradients where they lie.

FSDP copies them into one flat buffer, and out of it again. It is handed a stand-in for that buffer, which
holds no memory and takes FSDP's three private operators for those copies. They are named here alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from distbench.recipe.shared_memory import TRACED_AS, all_gather, averages, reduce_scatter


class _Buffer(Tensor):
    message: Tensor  # as large as the buffer, on one element
    parts: list[Tensor]  # what FSDP would have copied in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fsdp, kwargs = torch.ops.fsdp, kwargs or {}
        if func is fsdp.all_gather_copy_in:
            args[1].parts = list(args[0])
            return args[1], args[1]
        if func is fsdp.split_with_sizes_copy:
            with record_function(TRACED_AS):
                return all_gather(kwargs["out"], vars(args[0]).pop("parts"))
        if func is fsdp.chunk_cat:
            kwargs["out"].parts = list(args[0])
            return None
        if func is Tensor.view:
            return args[0]
        if func.__name__ == "__get__":  # its dtype or device
            return func(args[0].message)
        raise NotImplementedError(
            f"this torch calls {func} on FSDP's buffer; set tuned.direct_collectives=false"
        )


def _stand_in(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    buffer = torch.empty(0, dtype=torch.uint8).as_subclass(_Buffer)
    buffer.message = torch.empty((), dtype=dtype).expand(*size)
    return buffer


class DirectGather:
    """It waits until FSDP copies out, since only then do the whole parameters have memory."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _stand_in(size, dtype)

    def __call__(self, **_: Any) -> None:
        pass


class DirectReduce:
    """FSDP asks for the input first, and then for the output."""

    def __init__(self) -> None:
        self._has_input = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self._has_input = not self._has_input
        return _stand_in(size, dtype) if self._has_input else torch.empty(*size, dtype=dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: _Buffer, op: Any, **_: Any) -> None:
        with record_function(TRACED_AS):
            reduce_scatter(output_tensor, vars(input_tensor).pop("parts"), input_tensor.message, averages(op))
