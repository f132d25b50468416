"""The two halves of MFU: the FLOPs of a step, and the device's peak."""

import re
import time
from dataclasses import dataclass

import torch

from distbench.measure.counting import OpCounter
from distbench.measure.steps import Stepper
from distbench.results.record import Peak
from distbench.runtime.ranks import Ranks

# Dense TFLOP/s from the makers' data sheets: (bf16 and fp16, fp32 without TF32). The first match wins,
# and whole words must match, since A10, H20 and B200 are parts of other names.
_DATASHEET_TFLOPS = (
    (r"A100", 312, 19.5),
    (r"H100 PCIe", 756, 51),
    (r"H100 NVL|H200 NVL", 835, 60),
    (r"H100 (80GB HBM3|SXM\d?)|H100$|H200", 989, 67),
    (r"GB200", 2500, None),
    (r"B200", 2250, None),
    (r"MI300X", 1300, 163.4),
)
_PROBE_SIZE = 1024
_PROBE_SECONDS = 0.4


@dataclass(frozen=True)
class StepCount:
    flops: int | None  # of all ranks
    collective_bytes: dict[str, int]  # of this rank
    notes: list[str]  # where the kernels or the mathematics differ from that count


def count_step(stepper: Stepper, length: int) -> StepCount:
    """Counts one eager step."""
    counter = OpCounter(stepper.task.model)
    batches = stepper.next_batches(length)
    with stepper.harness.arm("eager"):
        stepper.task.step(batches, counter.watch)
    whole = stepper.task.work(batches, length).complete
    own = (counter.flops if whole else 0, counter.flops_with_all_experts, counter.flops_within_windows)
    by_rank = stepper.ranks.gather((*own, counter.experts.found, counter.windows.found))
    counted, all_experts, within_windows, mixtures, windows = zip(*by_rank, strict=True)
    if not all(counted):
        return StepCount(None, dict(counter.collective_bytes), [])
    flops, notes = sum(counted), []
    step = f"a step of length {length}" if len(stepper.workload.config.lengths) > 1 else "a step"
    if sum(all_experts) > flops:
        chosen = " or ".join(f"{top_k} of {experts}" for top_k, experts in sorted(set().union(*mixtures)))
        notes.append(
            f"FLOPs and MFU count only the active experts, {chosen} a token, but the model runs all on every "
            f"token: it executes {sum(all_experts):,} FLOPs {step}, {sum(all_experts) / flops:.2f}x the count"
        )
    if sum(within_windows) < flops:
        sizes = sorted(set().union(*windows))
        window = f"{sizes[0]:,}" if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,}"
        notes.append(
            f"FLOPs and MFU count attention as if it had no mask; a window of {window} needs "
            f"{sum(within_windows):,} FLOPs {step}, {sum(within_windows) / flops:.1%} of the count"
        )
    return StepCount(flops, dict(counter.collective_bytes), notes)


def datasheet_flops(device_name: str, dtype: torch.dtype) -> float | None:
    if "MIG" in device_name.split():  # a slice of the card
        return None
    for pattern, half, single in _DATASHEET_TFLOPS:
        if re.search(rf"\b({pattern})\b", device_name.replace("-", " ")):
            tflops = single if dtype == torch.float32 else half
            return tflops and tflops * 1e12
    return None


def find_peak(ranks: Ranks, dtype: torch.dtype) -> Peak | None:
    if ranks.device.type == "cpu":
        ranks.barrier()  # so that they share cores as in a step
        return Peak(sum(ranks.gather(matmul_rate(dtype))), "measured")
    tf32 = dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
    known = ranks.device.type == "cuda" and not tf32
    rates = ranks.gather(datasheet_flops(torch.cuda.get_device_name(ranks.device), dtype) if known else None)
    return Peak(sum(rate or 0 for rate in rates), "datasheet") if all(rates) else None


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
