"""This machine as hardware to plan for."""

import time
from typing import Any

import torch

from distbench.common.processes import threads_each, usable_cpus
from distbench.config.hardware import data_sheet
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.measure.peak import matmul_rate
from distbench.runtime.precision import resolve_precision
from distbench.runtime.ranks import choose_device
from distbench.runtime.resources import free_host_memory

_COPY_BYTES = 2**26
_GLOO_SHARE_OF_MEMORY_RATE = 0.05  # it copies through sockets, and into buffers of its own
_CPU_FACTORS = {"matmul_efficiency": 0.8, "attention_efficiency": 0.5, "launch_us": 20, "hop_us": 300}


def local_hardware(config: Config, world_size: int) -> dict[str, Any]:
    """The values of a Hardware."""
    try:
        device = choose_device(config.device, 0, 1)
    except BadInput as error:
        raise BadInput(f"{error}; to plan for another machine, add hardware=NAME") from None
    if device.type == "cuda":
        return _gpu(device)
    if device.type != "cpu":
        raise BadInput(f"there is no plan for {device.type}; add device=cpu or hardware=NAME")
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_each(world_size))
    share = min(1, usable_cpus() / world_size)  # of a core, if ranks outnumber them
    tflops = share * matmul_rate(resolve_precision(config.precision, device).products) / 1e12
    copy_rate = share * _copy_rate() / 1e9
    torch.set_num_threads(threads)
    return _CPU_FACTORS | {
        "name": "this machine's CPU",
        "device": "cpu",
        "memory": max(1, free_host_memory() // world_size),
        "gpus_per_node": world_size,
        "half_tflops": tflops,
        "fp32_tflops": tflops,
        "memory_gb_per_s": copy_rate,
        "link_gb_per_s": _GLOO_SHARE_OF_MEMORY_RATE * copy_rate,
    }


def _gpu(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device)
    memory = torch.cuda.get_device_properties(device).total_memory
    return data_sheet(name) | {"name": name, "memory": memory, "gpus_per_node": torch.cuda.device_count()}


def _copy_rate() -> float:
    """Bytes read and written a second."""
    source, target = torch.ones(2, _COPY_BYTES, dtype=torch.uint8)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        target.copy_(source)
        seconds.append(time.perf_counter() - start)
    return 2 * _COPY_BYTES / min(seconds)
