"""Each rank's peak of resident memory while a model is built and sharded. Linux only.

torchrun --nproc-per-node 4 benchmarks/startup_memory.py model=gpt2_large
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from distbench.common.units import format_size
from distbench.compile.compiler import Compiler
from distbench.config.compose import load_config
from distbench.parallel.strategy import local_bytes
from distbench.runtime.ranks import Ranks, join
from distbench.runtime.resources import release_memory, trim_heap
from distbench.workload.prepare import build_model, prepare


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def measure(ranks: Ranks, overrides: Sequence[str]) -> tuple[int, int, int]:
    """Bytes of the peak above the starting level, of this rank's shard, and of the largest unit."""

    def build(*more: str):
        config = load_config([*overrides, "device=cpu", "compile=none", *more])
        workload = prepare(config, ranks.device, ranks.world_size, ranks.local_size)
        return build_model(workload, ranks, Compiler(config.compile)), workload.layout.units

    build("size=tiny")  # loads the code, which is resident too
    release_memory(ranks.device)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    start = _status_bytes("VmRSS")
    model, units = build()
    peak = _status_bytes("VmHWM") - start
    sizes = [4 * sum(p.numel() for p in model.get_submodule(path).parameters()) for path in ("", *units)]
    return peak, local_bytes(model.parameters()), max([sizes[0] - sum(sizes[1:]), *sizes[1:]])


if __name__ == "__main__":
    group = join("cpu", timeout_s=1800)
    by_rank = group.gather(measure(group, sys.argv[1:]))
    for rank, (peak, shard, unit) in enumerate(by_rank if group.rank == 0 else ()):
        sizes = f"peak {format_size(peak)}, shard {format_size(shard)}, largest unit {format_size(unit)}"
        print(f"rank {rank}: {sizes}; peak over their sum {peak / (shard + unit):.2f}")
