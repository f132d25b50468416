"""batch_size=auto: doubles the batch for as long as that is planned to fit, and to be worth it."""

import os
import pickle
import sys
from dataclasses import asdict, replace

from distbench.common.eta import time_left
from distbench.common.meter import Meter
from distbench.common.units import format_size
from distbench.config.hardware import Hardware, data_sheet, parse_hardware
from distbench.config.schema import Config
from distbench.data.kinds import kind_for_data
from distbench.data.packing import resolve_packing
from distbench.errors import BadInput
from distbench.plan.estimate import make_plan, model_kind, prepare_for
from distbench.results.health import TOO_SMALL
from distbench.results.plan import Plan

LARGEST_BATCH = 4096
_LEAST_GAIN = 1.05
_SHARE_OF_USABLE = 0.9  # since no plan knows of fragmentation, nor of the compiled arm
_ANY_GPU = "A100"
# Measured rates would make repeats of one run choose different sizes.
_ANY_CPU = {
    "half_tflops": 0.1,
    "fp32_tflops": 0.1,
    "memory_gb_per_s": 10,
    "link_gb_per_s": 0.5,
    "network_gb_per_s": 0.5,
    "matmul_efficiency": 0.8,
    "attention_efficiency": 0.5,
    "launch_us": 20,
    "hop_us": 300,
}


def choose_batch(config: Config, hardware: Hardware, world_size: int) -> tuple[int, str]:
    """Returns the batch size, and a note that says why it is no larger."""
    hardware = _with_rates(hardware)
    limit = _SHARE_OF_USABLE * hardware.usable_bytes

    rows = least = 2 if config.model.kind == "image_text" else 1  # a contrastive loss needs two
    planned = _without_reading(config)

    def plan(rows: int) -> Plan:
        return make_plan(replace(planned, batch_size=rows), hardware, world_size)

    meter = Meter()
    best = plan(rows)
    if _needs(best) > limit:
        return (
            rows,
            f"batch_size=auto chose {rows}, the least, although it may not fit: {_memory(best, limit)}",
        )
    reason = "that is the most that it chooses"
    while rows < LARGEST_BATCH:
        done = (rows // least).bit_length()
        left = time_left(meter.elapsed_s, done, (LARGEST_BATCH // least).bit_length())
        meter.say(f"planning batch_size={2 * rows}", left and f"at most {left}")
        if config.data != "synthetic" and not _text_is_enough(config, 2 * rows, hardware, world_size):
            reason = f"the text is too short for {2 * rows}"
            break
        larger = plan(2 * rows)
        if _needs(larger) > limit:
            reason = f"for {2 * rows}, {_memory(larger, limit)}"
            break
        if (gain := 2 * (best.step_ms or 0) / (larger.step_ms or 1)) < _LEAST_GAIN:
            reason = f"{2 * rows} is planned to raise the throughput by only {max(0, gain - 1):.1%}"
            break
        rows, best = 2 * rows, larger
    return rows, f"batch_size=auto chose {rows}: {reason}"


def _without_reading(config: Config) -> Config:
    """Swaps a stream of text for synthetic data where the shapes are the same, so that no plan reads it."""
    if config.data == "synthetic" or resolve_packing(config)[1] != "stream":
        return config
    kind = model_kind(config)
    if kind_for_data(config, kind) != kind:  # synthetic data would have images, and the file has none
        return replace(config, steps=1, warmup=0)
    return replace(config, data="synthetic")


def _text_is_enough(config: Config, rows: int, hardware: Hardware, world_size: int) -> bool:
    try:
        prepare_for(replace(config, batch_size=rows, steps=1, warmup=0), hardware, world_size)
    except BadInput:  # any other fault of the file shows again when the run reads it
        return False
    return True


def _with_rates(hardware: Hardware) -> Hardware:
    """Only the ratios of rates matter here, so those of any GPU do for one that is not known."""
    known = {key: value for key, value in asdict(hardware).items() if value is not None}
    return parse_hardware(known | _ANY_CPU if hardware.device == "cpu" else data_sheet(_ANY_GPU) | known)


def _needs(plan: Plan) -> int:
    return max(plan.peak_memory_bytes, plan.reserved_memory_bytes or 0)


def _memory(plan: Plan, limit: float) -> str:
    return f"the plan needs {format_size(_needs(plan))}, and may use {format_size(limit)}"


def _answer_rank() -> None:
    """Serves workload/auto_batch.py, over stdin and stdout."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a model's prints must not mix with it
        config, device, world_size = pickle.load(sys.stdin.buffer)
        try:
            hardware = parse_hardware(data_sheet(device["name"]) | device)
            pickle.dump(choose_batch(config, hardware, world_size), answer)
        except BadInput as error:
            pickle.dump(str(error), answer)


def plan_as_asked(config: Config, hardware: Hardware, world_size: int) -> Plan:
    """The plan of a config whose batch size may be `auto`."""
    if config.batch_size != "auto":
        return make_plan(config, hardware, world_size)
    rows, note = choose_batch(config, hardware, world_size)
    plan = make_plan(replace(config, batch_size=rows), hardware, world_size)
    return replace(plan, notes=[note, *(other for other in plan.notes if TOO_SMALL not in other)])


if __name__ == "__main__":
    _answer_rank()
