"""Each rank's peak of resident memory while a model is built and sharded. Linux only.

torchrun --nproc-per-node 4 benchmarks/startup_memory.py model=gpt2_large
torchrun --nproc-per-node 4 benchmarks/startup_memory.py experts

`experts` first saves a Mixtral of 1.3 GiB in the temporary folder, in bf16 and with each expert apart, as the
published ones are stored. It then loads that as a pretrained model.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch
import transformers

from distbench.common.units import format_size
from distbench.compile.compiler import Compiler
from distbench.config.compose import load_config
from distbench.parallel.strategy import local_bytes
from distbench.runtime.ranks import Ranks, join
from distbench.runtime.resources import release_memory, trim_heap
from distbench.workload.assemble import build_model
from distbench.workload.prepare import prepare


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def save_experts(ranks: Ranks, scratch: str, width: int, layers: int) -> list[str]:
    """Returns the keys that load the model."""
    folder = ranks.gather(f"{scratch}/{width}")[0]
    if ranks.rank == 0:
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
        config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        transformers.logging.disable_progress_bar()
        model.save_pretrained(folder, max_shard_size="300MB")
    ranks.barrier()
    return ["model=hf", f"model.hub={folder}", "model.pretrained=true"]


def measure(ranks: Ranks, overrides: Sequence[str], tiny: Sequence[str] = ()) -> tuple[int, int, int, int]:
    """Bytes of the peak above the starting level, of this rank's shard, of the largest unit, and read."""

    def build(keys: Sequence[str]):
        config = load_config([*keys, "device=cpu", "compile=none"])
        workload = prepare(config, ranks)
        return build_model(workload, Compiler(config.compile)), workload.layout.units

    build(tiny or [*overrides, "size=tiny"])  # loads the code, which is resident too
    release_memory(ranks.device)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    start, read = _status_bytes("VmRSS"), psutil.Process().io_counters().read_chars
    model, units = build(overrides)
    peak, read = _status_bytes("VmHWM") - start, psutil.Process().io_counters().read_chars - read
    sizes = [4 * sum(p.numel() for p in model.get_submodule(path).parameters()) for path in ("", *units)]
    return peak, local_bytes(model.parameters()), max([sizes[0] - sum(sizes[1:]), *sizes[1:]]), read


def main(arguments: list[str]) -> None:
    ranks = join("cpu", timeout_s=1800)
    with tempfile.TemporaryDirectory() as scratch:
        full, tiny = arguments, list[str]()
        if arguments[:1] == ["experts"]:
            full = [*save_experts(ranks, scratch, width=1024, layers=12), *arguments[1:]]
            tiny = [*save_experts(ranks, scratch, width=32, layers=2), *arguments[1:]]
        by_rank = ranks.gather(measure(ranks, full, tiny))
    for rank, (peak, shard, unit, read) in enumerate(by_rank if ranks.rank == 0 else ()):
        sizes = f"peak {format_size(peak)}, shard {format_size(shard)}, largest unit {format_size(unit)}"
        print(
            f"rank {rank}: {sizes}; peak over their sum {peak / (shard + unit):.2f}; read {format_size(read)}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
