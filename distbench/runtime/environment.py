"""What a run ran on."""

import os
import platform
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from distbench import __version__
from distbench.runtime.ranks import Ranks

_PACKAGES = (
    "transformers",
    "diffusers",
    "peft",
    "torchao",
    "triton",
    "onnxruntime",
    "numpy",
    "hydra-core",
    "wandb",
)
# Named families alone, since the rest of an environment may hold anything.
_VARIABLES = re.compile(
    r"(NCCL|RCCL|TORCH|TORCHINDUCTOR|TORCHDYNAMO|PYTORCH|TRITON|GLOO|OMP|MKL|KMP|MALLOC|CUBLAS)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|CUDA_DEVICE_MAX_CONNECTIONS|LD_PRELOAD"
)
_DRIVER_FILES = {"cuda": Path("/proc/driver/nvidia/version"), "rocm": Path("/sys/module/amdgpu/version")}
_SLURM_VARIABLES = (
    "JOB_ID",
    "ARRAY_JOB_ID",
    "ARRAY_TASK_ID",
    "JOB_PARTITION",
    "JOB_NODELIST",
    "RESTART_COUNT",
)


def describe_environment(ranks: Ranks) -> dict[str, Any]:
    places = ranks.gather(own_place(ranks.device))
    return with_places(own_environment(ranks.device), places, ranks.world_size // ranks.local_size)


def own_place(device: torch.device) -> Sequence[Any]:
    return socket.gethostname(), device_name(device), device_memory(device), _driver(device)


def with_places(environment: dict[str, Any], places: Sequence[Sequence[Any]], nodes: int) -> dict[str, Any]:
    """Adds what `own_place` gave on each rank."""
    hosts, devices, memories, drivers = zip(*places, strict=True)
    driver = " + ".join(sorted(set(filter(None, drivers))))  # the nodes of a cluster may differ
    return environment | {
        "versions": environment["versions"] | ({"driver": driver} if driver else {}),
        "world_size": len(places),
        "nodes": nodes,
        "hosts": list(hosts),
        "devices": list(devices),
        "device_memory_bytes": min(memories) if all(memories) else None,
    }


def own_environment(device: torch.device) -> dict[str, Any]:
    return {
        "versions": _versions(device),
        "platform": platform.platform(),
        "backend": torch.distributed.get_default_backend_for_device(device),
        "threads": torch.get_num_threads(),
        "variables": {name: os.environ[name] for name in sorted(os.environ) if _VARIABLES.fullmatch(name)},
        "slurm": {
            name.lower(): os.environ[f"SLURM_{name}"]
            for name in _SLURM_VARIABLES
            if f"SLURM_{name}" in os.environ
        },
    }


def _versions(device: torch.device) -> dict[str, str]:
    versions = {
        "distbench": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    if device.type == "cuda":
        versions["rocm" if torch.version.hip else "cuda"] = str(torch.version.hip or torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        if cudnn := torch.backends.cudnn.version():
            versions["miopen" if torch.version.hip else "cudnn"] = str(cudnn)
    return versions


def _driver(device: torch.device) -> str | None:
    """The kernel module's version. torch tells only that of the CUDA that it was built with."""
    path = _DRIVER_FILES["rocm" if torch.version.hip else "cuda"]
    with suppress(OSError):
        if device.type == "cuda" and (found := re.search(r"\d+(\.\d+)+", path.read_text())):
            return found[0]
    return None


def device_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return f"{device.type} on {platform.machine()}"
    cpuinfo = Path("/proc/cpuinfo")
    named = (
        re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    )
    return named[1] if named else platform.processor() or platform.machine()
