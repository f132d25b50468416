"""A YAML file of `TrainingArguments`, as `export --to trainer` writes it, as the keys of a run."""

from typing import Any

from distbench.trainers.from_accelerate import (
    BACKENDS,
    IDLE_IN_FSDP,
    MODES,
    NO_DEEPSPEED,
    read_fsdp,
    read_mixed_precision,
)
from distbench.trainers.reading import Reading, Section

TELLING_KEYS = ("per_device_train_batch_size", "fsdp")
_IDLE = (
    *("output_dir", "num_train_epochs", "max_steps", "lr_scheduler_type", "warmup_steps", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "seed", "report_to", "run_name", "logging_steps"),
    *("logging_strategy", "eval_strategy", "eval_steps", "per_device_eval_batch_size", "save_strategy"),
    *("save_steps", "save_total_limit", "dataloader_num_workers", "fsdp_config", "torch_compile_mode"),
    *("ddp_find_unused_parameters", "torch_compile_backend"),
)


def read_trainer(values: dict[str, Any]) -> Reading:
    file, reading = Section(values), Reading()
    settings = reading.settings
    file.refuse("deepspeed", NO_DEEPSPEED)
    if file.flag("use_cpu"):
        settings["device"] = "cpu"
    settings["parallel"] = "ddp"
    if sharded := file.flag("fsdp"):
        fsdp = file.section("fsdp_config", "fsdp_")
        if fsdp.flag("cpu_offload"):
            settings["parallel.cpu_offload"] = "true"
        read_fsdp(fsdp, reading, version=2, policy="TRANSFORMER_BASED_WRAP", least=0)
        reading.idle += fsdp.rest(IDLE_IN_FSDP)
    elif file.flag("ddp_find_unused_parameters"):
        settings["parallel.find_unused_parameters"] = "true"
    if file.flag("gradient_checkpointing") | file.flag("activation_checkpointing"):
        settings["checkpointing"] = "full"
    half = [name for name in ("bf16", "fp16") if file.flag(name)]
    read_mixed_precision(half[0] if half else "no", reading, sharded)
    backend = file.word("torch_compile_backend", BACKENDS, "inductor" if file.flag("torch_compile") else "no")
    settings |= {"compile": "none"} if backend == "no" else {"compile": backend, "compile.scope": "model"}
    if backend == "inductor" and (mode := file.word("torch_compile_mode", MODES, "default")) != "default":
        settings["compile.mode"] = mode
    _read_step(file, reading)
    reading.idle += file.rest(_IDLE)
    return reading


def _read_step(file: Section, reading: Reading) -> None:
    settings, micro_steps = reading.settings, file.number("gradient_accumulation_steps", 1)
    settings |= {"batch_size": str(file.number("per_device_train_batch_size", 8))}
    settings |= {"grad_accum": str(micro_steps), "max_grad_norm": f"{file.amount('max_grad_norm', 1):g}"}
    if file.peek("learning_rate") is not None:
        settings["learning_rate"] = repr(file.amount("learning_rate", 0))
    optimizer = file.word("optim", ("adamw_torch", "adamw_torch_fused", "sgd"), "adamw_torch_fused")
    if optimizer == "sgd":
        settings["optimizer"] = "sgd"
    elif optimizer == "adamw_torch_fused":
        settings |= {"recipe": "tuned", "tuned.others": "false", "tuned.fused_optimizer": "true"}
    accelerator = file.section("accelerator_config")
    accumulation = accelerator.section("gradient_accumulation_kwargs")
    if not accumulation.flag("sync_each_batch") and micro_steps > 1:
        settings["parallel.sync_micro_steps"] = "false"
    reading.idle += [*accumulation.rest(()), *accelerator.rest()]
