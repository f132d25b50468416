"""The FLOP/s that MFU is a share of."""

import time

import torch

from distbench.config.hardware import data_sheet
from distbench.results.record import Peak
from distbench.runtime.precision import tf32_flags
from distbench.runtime.ranks import Ranks

_PROBE_SIZE = 1024
_PROBE_SECONDS = 0.4


def rate_key(dtype: torch.dtype) -> str:
    """The key of a hardware file that has the peak of products in that dtype."""
    return {4: "fp32_tflops", 2: "half_tflops", 1: "fp8_tflops"}[dtype.itemsize]


def datasheet_flops(device_name: str, dtype: torch.dtype) -> float | None:
    tflops = data_sheet(device_name).get(rate_key(dtype))
    return tflops and tflops * 1e12


def find_peak(ranks: Ranks, dtype: torch.dtype, given_tflops: float | None = None) -> Peak | None:
    if given_tflops:
        return Peak(ranks.world_size * given_tflops * 1e12, "given")
    if ranks.device.type == "cpu":
        ranks.barrier()  # so that they share cores as in a step
    return peak_of(ranks.gather(own_rate(ranks.device, dtype)), ranks.device)


def own_rate(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type == "cpu":
        return matmul_rate(dtype) if dtype.itemsize > 1 else None  # float8 is emulated, and has no peak
    known = device.type == "cuda" and not (dtype == torch.float32 and any(tf32_flags().values()))
    return datasheet_flops(torch.cuda.get_device_name(device), dtype) if known else None


def peak_of(rates: list[float | None], device: torch.device) -> Peak | None:
    total = sum(rate or 0 for rate in rates)
    return Peak(total, "measured" if device.type == "cpu" else "datasheet") if all(rates) else None


def matmul_rate(dtype: torch.dtype) -> float:
    """The best FLOP/s of a square product on the CPU."""
    best, size, deadline = 0.0, 128, time.perf_counter() + _PROBE_SECONDS
    while time.perf_counter() < deadline:
        matrix = torch.ones(size, size, dtype=dtype)
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        elapsed = time.perf_counter() - start
        best = max(best, 2 * size**3 / elapsed)
        # Half precision without hardware support is too slow for large matrices.
        if size < _PROBE_SIZE and elapsed < _PROBE_SECONDS / 32:
            size *= 2
    return best
