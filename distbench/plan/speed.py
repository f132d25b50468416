"""From the work of a simulated step to its time, by data-sheet rates and named efficiencies."""

from collections import Counter, defaultdict

import torch

from distbench.config.hardware import Hardware
from distbench.config.schema import Config
from distbench.measure.counting import COLLECTIVES
from distbench.measure.peak import rate_key
from distbench.parallel.mesh import REPLICATE
from distbench.plan.ledger import Segment
from distbench.plan.simulate import Trace, most_rounds
from distbench.workload.tasks import task_type
from distbench.workload.workload import Workload


class _RateUnknown(Exception):
    pass


def _rate(value: float | None, unit: float, efficiency: float) -> float:
    if value is None:
        raise _RateUnknown
    return value * unit * efficiency


def repeats(segment: Segment, config: Config) -> int:
    """How many rounds of the real step this one stands for."""
    rounds = task_type(config).rounds(config)
    return max(1, rounds - most_rounds(config) + 1) if segment.round == 1 else 1


def communicated(trace: Trace, config: Config) -> dict[str, int]:
    """Whole bytes of each kind of collective, as `profile=true` counts them."""
    passes = {segment: usage for segment, usage in trace.items() if segment.phase != "optimizer"}
    totals = {
        name: sum(usage.work[name] * repeats(segment, config) for segment, usage in passes.items())
        for name in COLLECTIVES.values()
    }
    return {name: size for name, size in totals.items() if size}


def step_seconds(trace: Trace, workload: Workload, hardware: Hardware, arm: str) -> float | None:
    """None if the hardware lacks a rate that this step needs."""
    phases: dict[Segment, list[tuple[float, float, float]]] = defaultdict(list)
    try:
        for segment, usage in trace.items():
            share = hardware.compiled_traffic if arm == "compiled" and _is_compiled(segment, workload) else 1
            work = usage.work
            launch = (work["kernels"] + share * work["pointwise kernels"]) * hardware.launch_us / 1e6
            compute = _compute_s(work, share, segment.phase, workload, hardware)
            communication = sum(_ring_s(work, name, workload, hardware) for name in COLLECTIVES.values())
            phases[Segment(segment.round, segment.phase, "")].append((launch, compute, communication))
    except _RateUnknown:
        return None
    return sum(repeats(phase, workload.config) * _overlap(parts, hardware) for phase, parts in phases.items())


def share_of_peak(trace: Trace, workload: Workload, hardware: Hardware, step_ms: float) -> float:
    """What the products of a step make of the device's peak. Unlike MFU, it counts recomputed ones."""
    flops = sum(
        usage.work[f"{kind} flops"] * repeats(segment, workload.config)
        for segment, usage in trace.items()
        for kind in ("matmul", "float8", "attention")
    )
    return 1000 * flops / step_ms / _peak(hardware, workload.precision.narrowest, 1)


def _peak(hardware: Hardware, dtype: torch.dtype, efficiency: float) -> float:
    return _rate(getattr(hardware, rate_key(dtype)), 1e12, efficiency)


def _overlap(parts: list[tuple[float, float, float]], hardware: Hardware) -> float:
    launch, compute, communication = map(sum, zip(*parts, strict=True))
    if hardware.device == "cpu":
        return launch + compute + communication  # the same cores do all three
    # Nothing hides what is gathered before the first block, or reduced after the last.
    exposed = parts[0][2] + (parts[-1][2] if len(parts) > 1 else 0)
    return max(launch, compute, communication - exposed) + exposed


def _is_compiled(segment: Segment, workload: Workload) -> bool:
    whole = workload.config.compile.scope == "model" or not workload.layout.blocks
    outside_too = whole or "compiled_loss" in workload.recipe.levers  # the loss is nearly all that is there
    return segment.phase != "optimizer" and (segment.in_block or outside_too)


def _compute_s(work: Counter[str], share: float, phase: str, workload: Workload, hardware: Hardware) -> float:
    on_host = phase == "optimizer" and workload.config.parallel.cpu_offload
    memory = _rate(
        hardware.host_gb_per_s if on_host else hardware.memory_gb_per_s, 1e9, hardware.memory_efficiency
    )
    precision = workload.precision
    rates = {
        "matmul": _peak(hardware, precision.products, hardware.matmul_efficiency),
        "float8": _peak(hardware, precision.narrowest, hardware.matmul_efficiency),
        "attention": _peak(hardware, precision.products, hardware.attention_efficiency),
    }
    products = sum(
        max(work[f"{kind} flops"] / rate, work[f"{kind} bytes"] / memory) for kind, rate in rates.items()
    )
    return products + (share * work["pointwise bytes"] + work["copied bytes"]) / memory


def _ring_s(work: Counter[str], name: str, workload: Workload, hardware: Hardware) -> float:
    """The seconds of one kind of collective, as a ring. It uses the network link of each member on a node."""
    if not work[name]:
        return 0.0
    mesh, parallel = workload.strategy.mesh, workload.strategy.settings
    axis = REPLICATE if name == "all_reduce" and REPLICATE in mesh.axes else list(mesh.axes)[-1]
    members, spacing = mesh.size(axis), mesh.stride(axis)
    on_node = min(members, max(1, hardware.gpus_per_node // spacing))
    rates = [_rate(hardware.link_gb_per_s, 1e9, hardware.link_efficiency)] if on_node > 1 else []
    if on_node < members:
        rates.append(on_node * _rate(hardware.network_gb_per_s, 1e9, hardware.link_efficiency))
    if "shared_memory" in workload.recipe.levers:  # written once and read once
        rates = [_rate(hardware.memory_gb_per_s, 1e9, hardware.memory_efficiency) / 4]
    sent = work[name] * (members - 1) / members / min(rates, default=1)
    waits = work[f"{name} calls"] * (members - 1) * hardware.hop_us / 1e6
    seconds = (sent + waits) * (2 if name == "all_reduce" else 1)
    if parallel.cpu_offload and name != "all_reduce":
        seconds += work[name] / members / _rate(hardware.host_gb_per_s, 1e9, hardware.link_efficiency)
    return seconds
