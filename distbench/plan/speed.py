"""From the work of a step to its time: what each kind of work takes, and what hides behind what."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from distbench.config.hardware import Hardware
from distbench.measure.counting import COLLECTIVES
from distbench.parallel.mesh import CONTEXT, EXPERT, EXPERT_SHARDS, SHARDS, TENSOR
from distbench.plan.kernels import (
    attention_seconds,
    collective_seconds,
    memory_seconds,
    product_seconds,
    rate,
)
from distbench.plan.ledger import traffic_key
from distbench.plan.step import Phase, Step

Seconds = dict[str, float]
# The kinds of work that have a price of their own, and the part of a step that a reader sees each under.
PART_OF = {
    "matmul": "products",
    "float8": "products",
    "grouped": "products",
    "unaligned": "products",
    "convolution": "products",
    "attention": "attention",
    "masked attention": "attention",
    "elementwise": "elementwise",
    "optimizer": "optimizer",
    "link": "communication",
    "network": "communication",
    "host": "communication",
    "launches": "launches",
    "stragglers": "stragglers",
}
PRODUCTS = tuple(kind for kind, part in PART_OF.items() if part == "products")
ATTENTION = tuple(kind for kind, part in PART_OF.items() if part == "attention")
_AWAITED = (TENSOR, CONTEXT, EXPERT)  # the next layer needs what these axes exchange, so nothing hides it


@dataclass(frozen=True)
class Timing:
    kinds: Seconds  # what each adds to the step, so that hidden work counts only as far as it slows the rest
    bound_by: str  # the part that sets the pace for most of the step

    @property
    def seconds(self) -> float:
        return sum(self.kinds.values())


def time_step(step: Step, hardware: Hardware, arm: str, slower: Mapping[str, float] | None = None) -> Timing:
    """`slower` multiplies the time of some kinds of work. Raises RateUnknown if a needed rate is missing."""
    kinds: Seconds = {}
    paces: Seconds = {}
    for phase in step.phases:
        spent, pace = _time_phase(phase, step, hardware, arm, slower or {})
        _add(kinds, spent, phase.repeats)
        _add(paces, {pace: sum(spent.values())} if pace else by_part(spent), phase.repeats)
    # All ranks wait for the slowest, and the largest of n normal draws lies this many deviations out.
    kinds["stragglers"] = sum(kinds.values()) * hardware.jitter * math.sqrt(2 * math.log(step.world_size))
    return Timing(kinds, max(paces, key=paces.__getitem__))


def by_part(kinds: Seconds) -> Seconds:
    parts = dict.fromkeys(PART_OF.values(), 0.0)
    for kind, seconds in kinds.items():
        parts[PART_OF[kind]] += seconds
    return parts


def _add(total: Seconds, more: Mapping[str, float], times: float = 1) -> None:
    for key, seconds in more.items():
        total[key] = total.get(key, 0) + times * seconds


def _time_phase(
    phase: Phase, step: Step, hardware: Hardware, arm: str, slower: Mapping[str, float]
) -> tuple[Seconds, str | None]:
    """Also returns the part that the device waits for, if it does."""

    def corrected(kinds: Seconds) -> Seconds:
        return {kind: seconds * slower.get(kind, 1) for kind, seconds in kinds.items()}

    busy: Seconds = {}
    launches, background = 0.0, []
    for part in phase.parts:
        share = hardware.compiled_traffic if arm == "compiled" and part.compiles else 1
        work = part.work
        _add(busy, corrected(_computing(work, share, phase.name, step, hardware)))
        if arm == "compiled" and part.compiles and "recompute_pointwise" in step.levers:
            _add(busy, corrected({"elementwise": memory_seconds(hardware, work["recomputed bytes"])}))
        _add(busy, corrected(_communicating(work, True, step, hardware)))
        background.append(corrected(_communicating(work, False, step, hardware)))
        operators = (work["kernels"] + _after_fusion(work, "kernels", share)) * hardware.launch_us
        launches += (operators + work["collectives"] * hardware.collective_launch_us) / 1e6
    launches *= slower.get("launches", 1)
    if hardware.device == "cpu":  # the same cores do it all
        for each in (*background, {"launches": launches}):
            _add(busy, each)
        return busy, None
    return _overlap(busy, background, launches, hardware)


def _overlap(
    busy: Seconds, background: list[Seconds], launches: float, hardware: Hardware
) -> tuple[Seconds, str | None]:
    """FSDP's collectives run beside the device's work, and the host launches ahead of both."""
    hidden: Seconds = {}
    for each in background[1:-1]:
        _add(hidden, each)
    computing, sending = sum(busy.values()), sum(hidden.values())
    # While both run, a collective takes processors and memory bandwidth from the kernels.
    added = max(0, sending - computing) + hardware.contention * min(sending, computing)
    _add(busy, hidden, added / sending if sending else 0)
    busy["launches"] = max(0, launches - computing - added)
    # Nothing hides what is gathered before the first block, or reduced after the last.
    for each in (*background[:1], *background[1:][-1:]):
        _add(busy, each)
    return busy, "launches" if busy["launches"] else "communication" if sending > computing else None


def _after_fusion(work: Counter[str], unit: str, share: float) -> float:
    """`share` is left of what perfect fusion would save."""
    eager = work[f"pointwise {unit}"]
    least = min(eager, work[f"fused {unit}"])
    return least + share * (eager - least)


def _computing(work: Counter[str], share: float, phase: str, step: Step, hardware: Hardware) -> Seconds:
    kinds = {}
    for kind in PRODUCTS:
        if flops := work[f"{kind} flops"]:
            key = "fp8_tflops" if kind == "float8" else step.rate_key
            slowed = kind == "unaligned" and hardware.device == "cuda" and key != "fp32_tflops"
            speed = hardware.unaligned_speed if slowed else 1
            kinds[kind] = product_seconds(hardware, key, flops / speed, work[f"{kind} bytes"])
    for kind in ATTENTION:
        if flops := work[f"{kind} flops"]:
            figures = flops, work[f"{kind} flops a key"], work[f"{kind} bytes"]
            kinds[kind] = attention_seconds(hardware, step.rate_key, *figures, masked=kind != "attention")
    size = _after_fusion(work, "bytes", share) + work["copied bytes"]
    if phase == "optimizer" and step.config.parallel.cpu_offload:
        return kinds | {"host": size / rate(hardware.host_gb_per_s, 1e9, hardware.memory_efficiency)}
    seconds = memory_seconds(hardware, size)
    if hardware.allocation_gb_per_s and "keep_memory" not in step.levers:
        seconds += share * work["fresh bytes"] / rate(hardware.allocation_gb_per_s, 1e9)
    return kinds | {"optimizer" if phase == "optimizer" else "elementwise": seconds}


def _communicating(work: Counter[str], awaited: bool, step: Step, hardware: Hardware) -> Seconds:
    kinds: Seconds = {}
    for line, (members, on_node) in step.lines.items():
        if members == 1 or (line in _AWAITED) != awaited:
            continue
        of_fsdp = line in (SHARDS, EXPERT_SHARDS)
        for name in COLLECTIVES.values():
            if not (size := work[key := traffic_key(line, name)]):
                continue
            if of_fsdp and "shared_memory" in step.levers:  # written once and read once
                own = 2 * size / members * ("direct_collectives" in step.levers)  # which FSDP's copies move
                seconds = memory_seconds(hardware, 4 * size * (members - 1) / members + own)
            else:
                seconds = collective_seconds(hardware, name, size, work[f"{key} calls"], members, on_node)
            if awaited and hardware.device == "cuda":  # the streams hand over, and the ranks fall in step
                seconds += work[f"{key} calls"] * hardware.stall_us / 1e6
            _add(kinds, {"network" if on_node < members else "link": seconds})
            if step.config.parallel.cpu_offload and of_fsdp and name != "all_reduce":
                host = rate(hardware.host_gb_per_s, 1e9, hardware.link_efficiency)
                _add(kinds, {"host": size / members / host})
    return kinds
