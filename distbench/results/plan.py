"""The fields of `plan --json`. docs/planning.md describes them. An unknown figure is None, never 0."""

from dataclasses import dataclass, field
from typing import Any

from distbench.results.record import DataFacts

KINDS = ("parameters", "gradients", "optimizer", "activations", "communication")
CANNOT_COMPILE = (
    "a run would end as invalid: a checkpointed block compiles whole or not at all, and model.wrap puts "
    "units inside the blocks; wrap only the blocks, or use checkpointing=none or compile=none"
)


@dataclass(frozen=True)
class Speed:
    step_ms: float | None
    tokens_per_s: float | None  # all ranks together


@dataclass(frozen=True, kw_only=True)
class Plan:
    estimate: bool = True  # so that no reader takes these for measurements
    parameters: int
    trainable_parameters: int | None = None
    idle_parameters: int  # those that the step never reads
    idle_modules: list[str]  # the outermost paths that hold them
    world_size: int
    peak_memory_bytes: int
    peak_phase: str
    memory_breakdown: dict[str, int]
    reserved_memory_bytes: int | None
    usable_memory_bytes: int
    fits: bool
    communicated_bytes: int
    collective_bytes: dict[str, int]
    tokens_per_s: float | None
    eager: Speed
    compiled: Speed | None
    levers: list[str]
    leaves_out: list[str]
    notes: list[str]
    hardware: dict[str, Any]
    config: dict[str, Any]
    data: DataFacts | None = None  # with the shares of all the examples that were read
    axes: dict[str, int] = field(default_factory=dict)  # as in a result's `sharding`
    axis_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def step_ms(self) -> float | None:
        return (self.compiled or self.eager).step_ms
