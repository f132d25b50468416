"""Which keys of its config a recorded job has read, and what that means beside a benchmark."""

from distbench.config.keys import is_among

RECORDED = "recorded"  # its `data`
UNREAD = ("optimizer", "learning_rate", "max_grad_norm", "seed", "steps")  # they are None
_READ = (
    *(
        "model.name",
        "model.hub",
        "task",
        "device",
        "precision",
        "recipe",
        "checkpointing",
        "checkpoint_share",
    ),
    *("batch_size", "seq_len", "grad_accum", "compile.name", "compile.scope", "world_size", "nodes"),
    *("parallel.name", "parallel.reshard_after_forward", "parallel.cpu_offload"),
    *("parallel.tensor", "parallel.context", "parallel.expert"),
)


def is_read(key: str) -> bool:
    return is_among(key, _READ)
