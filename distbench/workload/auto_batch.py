"""Resolves batch_size=auto inside a run.

A plan needs a process group of its own, so rank 0 has a child make it. plan/batch_size.py is that child.
"""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.runtime.environment import device_memory, device_name
from distbench.runtime.precision import resolve_precision
from distbench.runtime.ranks import Ranks
from distbench.runtime.resources import free_host_memory


def plan_batch(config: Config, ranks: Ranks) -> tuple[Config, list[str]]:
    """Returns the config with a number, which is the same on all ranks, and a note on how it came about."""
    device = ranks.device
    if device.type not in ("cpu", "cuda"):
        raise BadInput(f"batch_size=auto needs a plan, and there is none for {device.type}; give a number")
    memory = min(ranks.gather(device_memory(device) or max(1, free_host_memory() // ranks.local_size)))
    hardware = {
        "name": device_name(device),
        "device": device.type,
        "memory": memory,
        "gpus_per_node": ranks.local_size,
    }
    # The child sees no GPU, so it cannot tell whether this one has bf16.
    asked = replace(config, precision=resolve_precision(config.precision, device).name)  # type: ignore[arg-type]
    answer = ranks.gather(_ask_child(asked, hardware, ranks.world_size) if ranks.rank == 0 else "")[0]
    if isinstance(answer, str):
        raise BadInput(f"batch_size=auto needs a plan, but {answer}. Give a number instead")
    return replace(config, batch_size=answer[0]), [answer[1]]


def _ask_child(config: Config, hardware: dict[str, object], world_size: int) -> tuple[int, str] | str:
    """Returns the batch size and its note, or why there is none."""
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "")  # a context takes memory
    child = subprocess.run(
        [sys.executable, "-m", "distbench.plan.batch_size"],
        input=pickle.dumps((config, hardware, world_size)),
        stdout=subprocess.PIPE,
        env=os.environ | hidden | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode:
        return f"planning ended with code {child.returncode}"
    return pickle.loads(child.stdout)
