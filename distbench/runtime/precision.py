"""What each `precision` means in dtypes."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distbench.errors import BadInput
from distbench.runtime.nested import map_tensors

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: str
    weights: torch.dtype  # of the weights and inputs that forward sees
    products: torch.dtype  # of matrix products; it differs from `weights` under autocast

    @property
    def narrowest(self) -> torch.dtype:
        """The dtype whose peak rate MFU is a share of. Under fp8, `products` is that of all the rest."""
        return torch.float8_e4m3fn if self.name == "fp8" else self.products

    @property
    def scales_loss(self) -> bool:
        return self.products == torch.float16

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return nullcontext() if self.weights == self.products else torch.autocast(device.type, self.products)


def resolve_precision(asked: str, device: torch.device) -> Precision:
    gpu = device.type == "cuda"
    native_bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "auto":
        asked = "bf16" if native_bf16 else "fp32"
    if asked == "bf16" and gpu and not native_bf16:
        raise BadInput(f"{torch.cuda.get_device_name(device)} has no bf16; use precision=fp16 or fp32")
    if asked == "fp8":
        if device.type != "cpu" and not (gpu and _has_float8(device)):
            name = torch.cuda.get_device_name(device) if gpu else device.type
            raise BadInput(f"{name} has no float8 products; use precision=bf16")
        return Precision(asked, torch.bfloat16, torch.bfloat16)
    if asked == "amp":
        half = torch.bfloat16 if native_bf16 or device.type == "cpu" else torch.float16
        return Precision(asked, torch.float32, half)
    return Precision(asked, _DTYPES[asked], _DTYPES[asked])


def _has_float8(device: torch.device) -> bool:
    """From Ada and Hopper on, and from the MI300 on."""
    return torch.cuda.get_device_capability(device) >= ((9, 4) if torch.version.hip else (8, 9))


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Integer and complex tensors stay as they are."""
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def place(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Moves the tensors of a batch, however nested, and casts the floating-point ones."""
    return map_tensors(batch, lambda tensor: cast(tensor.to(device), dtype))


def switch_off_tf32() -> None:
    """torch lets cuDNN round fp32 to TF32, and NVIDIA's containers let matrix products do so too."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def tf32_flags() -> dict[str, bool]:
    """Where fp32 is rounded to TF32 on a GPU. A model's code may have switched it on, in either spelling."""
    backends: Any = torch.backends
    return {
        "matmul": backends.cuda.matmul.fp32_precision == "tf32",
        "convolution": backends.cudnn.conv.fp32_precision == "tf32",
    }
