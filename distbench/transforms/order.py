"""Registers the transforms, in the order in which they are applied. A later one wraps an earlier one."""

from distbench.transforms import (
    attention,
    checkpointing,
    chunked_loss,
    compiling,
    eager_experts,
    float8,
    generation,
    lora,
    packing,
    routing,
    split_loss,
    splitting,
)

ORDER = (
    float8.choose,  # first, since it replaces modules
    lora.choose,
    attention.choose,
    packing.choose,
    routing.choose,
    splitting.choose,
    chunked_loss.choose,
    split_loss.choose,
    checkpointing.choose,  # inside the compiled graphs, so that the compiler sees what is recomputed
    compiling.choose,
    generation.choose,  # outside them, since the search is not compiled
    eager_experts.choose,
)
