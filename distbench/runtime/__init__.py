"""The process group, and what is applied to a model: sharding, checkpointing, compiling."""
