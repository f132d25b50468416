"""From the work of a simulated step to its time, by data-sheet rates and named efficiencies."""

from collections import Counter, defaultdict

import torch

from distbench.config.hardware import Hardware
from distbench.config.schema import Config
from distbench.measure.counting import COLLECTIVES
from distbench.plan.ledger import Stretch
from distbench.plan.simulate import Trace, most_rounds
from distbench.workload.prepare import Workload


class _RateUnknown(Exception):
    pass


def _rate(value: float | None, unit: float, efficiency: float) -> float:
    if value is None:
        raise _RateUnknown
    return value * unit * efficiency


def repeats(stretch: Stretch, config: Config) -> int:
    """How many rounds of the real step this one stands for."""
    rounds = config.generate.max_new_tokens if config.task == "generate" else config.grad_accum
    return max(1, rounds - most_rounds(config) + 1) if stretch.round == 1 else 1


def communicated(trace: Trace, config: Config) -> dict[str, int]:
    """Whole bytes of each kind of collective, as `profile=true` counts them."""
    totals = {
        name: sum(usage.work[name] * repeats(stretch, config) for stretch, usage in trace.items())
        for name in COLLECTIVES.values()
    }
    return {name: size for name, size in totals.items() if size}


def step_seconds(trace: Trace, workload: Workload, hardware: Hardware, arm: str) -> float | None:
    """None if the hardware lacks a rate that this step needs."""
    phases: dict[Stretch, list[tuple[float, float, float]]] = defaultdict(list)
    try:
        for stretch, usage in trace.items():
            share = hardware.compiled_traffic if arm == "compiled" and _is_compiled(stretch, workload) else 1
            work = usage.work
            launching = (work["kernels"] + share * work["pointwise kernels"]) * hardware.launch_us / 1e6
            computing = _computing(work, share, stretch.phase, workload, hardware)
            talking = sum(_talking(work, name, workload, hardware) for name in COLLECTIVES.values())
            phases[Stretch(stretch.round, stretch.phase, "")].append((launching, computing, talking))
    except _RateUnknown:
        return None
    return sum(repeats(phase, workload.config) * _overlap(parts, hardware) for phase, parts in phases.items())


def _overlap(parts: list[tuple[float, float, float]], hardware: Hardware) -> float:
    launching, computing, talking = map(sum, zip(*parts, strict=True))
    if hardware.device == "cpu":
        return launching + computing + talking  # the same cores do all three
    # Nothing hides what is gathered before the first block, or reduced after the last.
    exposed = parts[0][2] + (parts[-1][2] if len(parts) > 1 else 0)
    return max(launching, computing, talking - exposed) + exposed


def _is_compiled(stretch: Stretch, workload: Workload) -> bool:
    whole = workload.config.compile.scope == "model" or not workload.layout.blocks
    outside_too = whole or "compiled_loss" in workload.tuning.levers  # the loss is nearly all that is there
    return stretch.phase != "optimizer" and (stretch.in_block or outside_too)


def _computing(work: Counter[str], share: float, phase: str, workload: Workload, hardware: Hardware) -> float:
    tflops = hardware.fp32_tflops if workload.precision.products == torch.float32 else hardware.half_tflops
    on_host = phase == "optimizer" and workload.config.parallel.cpu_offload
    memory = _rate(
        hardware.host_gb_per_s if on_host else hardware.memory_gb_per_s, 1e9, hardware.memory_efficiency
    )
    efficiencies = {"matmul": hardware.matmul_efficiency, "attention": hardware.attention_efficiency}
    products = sum(
        max(work[f"{kind} flops"] / _rate(tflops, 1e12, efficiency), work[f"{kind} bytes"] / memory)
        for kind, efficiency in efficiencies.items()
    )
    return products + (share * work["pointwise bytes"] + work["copied bytes"]) / memory


def _talking(work: Counter[str], name: str, workload: Workload, hardware: Hardware) -> float:
    """A ring. With several members on a node, it uses the network link of each."""
    if not work[name]:
        return 0.0
    shape, parallel = workload.mesh_shape, workload.config.parallel
    across_replicas = name == "all_reduce" and len(shape) == 2
    members, spacing = (shape[0], shape[1]) if across_replicas else (shape[-1], 1)
    on_node = min(members, max(1, hardware.gpus_per_node // spacing))
    rates = [_rate(hardware.link_gb_per_s, 1e9, hardware.link_efficiency)] if on_node > 1 else []
    if on_node < members:
        rates.append(on_node * _rate(hardware.network_gb_per_s, 1e9, hardware.link_efficiency))
    if "shared_memory" in workload.tuning.levers:  # written once and read once
        rates = [_rate(hardware.memory_gb_per_s, 1e9, hardware.memory_efficiency) / 4]
    sent = work[name] * (members - 1) / members / min(rates, default=1)
    waits = work[f"{name} calls"] * (members - 1) * hardware.hop_us / 1e6
    seconds = (sent + waits) * (2 if name == "all_reduce" else 1)
    if parallel.cpu_offload and name != "all_reduce":
        seconds += work[name] / members / _rate(hardware.host_gb_per_s, 1e9, hardware.link_efficiency)
    return seconds
