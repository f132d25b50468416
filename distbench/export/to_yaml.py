"""A config that gaps.py has left, as accelerate's config or as `TrainingArguments`."""

from typing import Any

from distbench.config.schema import DEFAULT_LEARNING_RATE, Config
from distbench.export.gaps import checkpoints_by_unit

_MIXED = {"fp32": "no", "amp": "bf16"}


def for_accelerate(config: Config, world_size: int, nodes: int) -> dict[str, Any]:
    parallel, compile_, on_cpu = config.parallel, config.compile, config.device == "cpu"
    unsharded = "NO" if parallel.name == "none" else "MULTI_CPU" if on_cpu else "MULTI_GPU"
    values: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP" if parallel.traits.shards else unsharded,
        "num_processes": world_size,
        "num_machines": nodes,
        "mixed_precision": _MIXED.get(config.precision, config.precision),
        "use_cpu": on_cpu,
    }
    if config.precision == "fp8":
        values["fp8_config"] = {"backend": "AO", "enable_fsdp_float8_all_gather": False}
    if parallel.traits.shards:
        fsdp: dict[str, Any] = _fsdp(config) | {"offload_params": parallel.cpu_offload}
        if classes := fsdp.get("transformer_layer_cls_to_wrap"):
            fsdp["transformer_layer_cls_to_wrap"] = ",".join(classes)
        if parallel.name == "fsdp1":  # the launcher reads only the older key
            fsdp["sharding_strategy"] = fsdp["reshard_after_forward"]
        values["fsdp_config"] = {f"fsdp_{key}": value for key, value in fsdp.items()}
    if parallel.name == "hsdp" or parallel.degrees:
        replicas = parallel.replicate or 1
        sizes = {"dp_replicate": replicas, "dp_shard": world_size // replicas // parallel.ranks_a_batch}
        sizes |= {"tp": parallel.tensor, "cp": parallel.context}
        values["parallelism_config"] = {f"parallelism_config_{axis}_size": n for axis, n in sizes.items()}
    if compile_.name != "none":
        values["dynamo_config"] = {
            "dynamo_backend": compile_.name.upper(),
            "dynamo_mode": compile_.mode,
            "dynamo_use_regional_compilation": compile_.scope == "block",
        } | ({"dynamo_use_dynamic": True} if compile_.dynamic else {})
    return values


def for_trainer(config: Config) -> dict[str, Any]:
    parallel, compile_ = config.parallel, config.compile
    adamw = "adamw_torch_fused" if config.recipe == "tuned" else "adamw_torch"
    values: dict[str, Any] = {
        "per_device_train_batch_size": config.rows,
        "gradient_accumulation_steps": config.grad_accum,
        "optim": "sgd" if config.optimizer == "sgd" else adamw,
        "max_grad_norm": config.max_grad_norm or 0.0,
        "bf16": config.precision in ("bf16", "amp"),
        "fp16": config.precision == "fp16",
        "use_cpu": config.device == "cpu",
    }
    if config.learning_rate != DEFAULT_LEARNING_RATE:
        values["learning_rate"] = config.learning_rate
    if config.grad_accum > 1 and parallel.sync_micro_steps:  # or FSDP would hold every gradient whole
        values["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    if config.checkpointing != "none" and not checkpoints_by_unit(config):
        values["gradient_checkpointing"] = True
    if parallel.traits.shards:
        values |= {"fsdp": True, "fsdp_config": _fsdp(config) | {"cpu_offload": parallel.cpu_offload}}
    elif parallel.name == "ddp":
        values["ddp_find_unused_parameters"] = parallel.find_unused_parameters
    if compile_.name != "none":
        values |= {"torch_compile": True, "torch_compile_backend": compile_.name}
        values |= {"torch_compile_mode": compile_.mode} if compile_.mode != "default" else {}
    return values


def _fsdp(config: Config) -> dict[str, Any]:
    """What both have under the same names."""
    reshards, wrap = config.parallel.reshard_after_forward, config.model.wrap
    values: dict[str, Any] = {"version": 2, "reshard_after_forward": reshards}
    if config.parallel.name == "fsdp1":
        values = {"version": 1, "reshard_after_forward": "FULL_SHARD" if reshards else "SHARD_GRAD_OP"}
        values |= {"backward_prefetch": "BACKWARD_PRE", "use_orig_params": True}
    if wrap == "root":
        values["auto_wrap_policy"] = "NO_WRAP"
    elif wrap == "size":
        values |= {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": config.model.wrap_min_parameters}
    else:
        values["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
        if wrap != "auto":
            names = [wrap] if isinstance(wrap, str) else wrap
            values["transformer_layer_cls_to_wrap"] = [name.rpartition(".")[2] for name in names]
    return values | {
        "activation_checkpointing": config.checkpointing != "none" and checkpoints_by_unit(config)
    }
