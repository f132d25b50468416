"""From the work of a simulated step to its time, by data-sheet rates and named efficiencies."""

import math
from collections import Counter, defaultdict
from itertools import product

import torch

from distbench.config.hardware import Hardware
from distbench.config.schema import Config
from distbench.measure.counting import COLLECTIVES, Traffic
from distbench.measure.peak import rate_key
from distbench.parallel.mesh import CONTEXT, EXPERT, EXPERT_SHARDS, LINES, SHARDS, TENSOR
from distbench.plan.ledger import Segment, traffic_key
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


def communicated(trace: Trace, config: Config) -> Traffic:
    """Whole bytes, as a run counts them."""
    traffic = Traffic()
    for segment, usage in trace.items():
        if segment.phase != "optimizer":
            for key in product(LINES, COLLECTIVES.values()):
                traffic[key] += usage.work[traffic_key(*key)] * repeats(segment, config)
    return traffic


def step_seconds(trace: Trace, workload: Workload, hardware: Hardware, arm: str) -> float | None:
    """None if the hardware lacks a rate that this step needs."""
    phases: dict[Segment, list[tuple[float, float, float]]] = defaultdict(list)
    try:
        for segment, usage in trace.items():
            share = hardware.compiled_traffic if arm == "compiled" and _is_compiled(segment, workload) else 1
            work = usage.work
            launch = (work["kernels"] + share * work["pointwise kernels"]) * hardware.launch_us / 1e6
            compute = _compute_s(work, share, segment.phase, workload, hardware)
            by_line = {
                line: sum(
                    _collective_s(work, line, name, workload, hardware) for name in COLLECTIVES.values()
                )
                for line in LINES
            }
            # The next layer needs what these axes exchange, so nothing hides it.
            waiting = sum(by_line.pop(line) for line in (TENSOR, CONTEXT, EXPERT))
            parts = launch, compute + waiting, sum(by_line.values())
            phases[Segment(segment.round, segment.phase, "")].append(parts)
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


def _collective_s(work: Counter[str], line: str, name: str, workload: Workload, hardware: Hardware) -> float:
    """The seconds of one kind of collective along one line of the mesh.

    A ring uses the network link of each member on a node. In an all-to-all, each rank uses only its own.
    """
    size, calls = work[traffic_key(line, name)], work[f"{traffic_key(line, name)} calls"]
    if not size:
        return 0.0
    ranks, of_fsdp = workload.strategy.mesh.members(line), line in (SHARDS, EXPERT_SHARDS)
    members, on_node = len(ranks), sum(rank < hardware.gpus_per_node for rank in ranks)
    link = _rate(hardware.link_gb_per_s, 1e9, hardware.link_efficiency) if on_node > 1 else math.inf
    network = (
        _rate(hardware.network_gb_per_s, 1e9, hardware.link_efficiency) if on_node < members else math.inf
    )
    if name == "all_to_all":
        sent = size / members * max((on_node - 1) / link, (members - on_node) / network)
        return sent + calls * hardware.hop_us / 1e6
    rate = min(link, on_node * network)
    if of_fsdp and "shared_memory" in workload.recipe.levers:  # written once and read once
        rate = _rate(hardware.memory_gb_per_s, 1e9, hardware.memory_efficiency) / 4
    sent, waits = size * (members - 1) / members / rate, calls * (members - 1) * hardware.hop_us / 1e6
    seconds = (sent + waits) * (2 if name == "all_reduce" else 1)
    if workload.config.parallel.cpu_offload and of_fsdp and name != "all_reduce":
        seconds += size / members / _rate(hardware.host_gb_per_s, 1e9, hardware.link_efficiency)
    return seconds
