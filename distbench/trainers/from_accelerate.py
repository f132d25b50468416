"""An accelerate config as the keys of a run. An absent setting means what `accelerate launch` takes."""

from typing import Any

from distbench.config.schema import MAX_WRAP_PARAMETERS
from distbench.errors import BadInput
from distbench.trainers.reading import Reading, Section

NO_DEEPSPEED = (
    "distbench does not run DeepSpeed. ZeRO-3 is nearest to parallel=fsdp, and ZeRO-2 to "
    "parallel.reshard_after_forward=false"
)
# In the order of the numbers that older files have in their place.
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
BACKENDS = ("no", "eager", "aot_eager", "inductor", "cudagraphs")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP")
_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_IDLE = (
    *("debug", "downcast_bf16", "enable_cpu_affinity", "gpu_ids", "machine_rank", "main_process_ip"),
    *("main_process_port", "main_training_function", "rdzv_backend", "same_network", "mpirun_config"),
    *("tpu_env", "tpu_name", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm", "tpu_zone", "command_file"),
    *("commands", "ipex_config", "deepspeed_config", "megatron_lm_config", "fsdp_config"),
    *("parallelism_config", "fp8_config"),
)
IDLE_IN_FSDP = (
    *("backward_prefetch", "backward_prefetch_policy", "forward_prefetch", "limit_all_gathers"),
    *("cpu_ram_efficient_loading", "sync_module_states", "state_dict_type", "use_orig_params"),
    *("min_num_params", "transformer_layer_cls_to_wrap", "sharding_strategy", "reshard_after_forward"),
    "auto_wrap_policy",
)
_IDLE_IN_MESH = (
    *("cp_backend", "cp_comm_strategy", "sp_backend", "sp_seq_length", "sp_seq_length_is_variable"),
    "sp_attn_implementation",
)


def read_accelerate(values: dict[str, Any]) -> Reading:
    file, reading = Section(values), Reading()
    kind = _distributed_type(file)
    if file.flag("use_cpu") or kind == "MULTI_CPU":
        reading.settings["device"] = "cpu"
    processes, machines = file.number("num_processes", -1, least=-1), file.number("num_machines", 1)
    if kind == "NO":  # the launcher then starts one process, whatever the file says
        processes = machines = 1
    if not processes or (processes > 0 and processes % machines):
        raise BadInput(f"num_processes is {processes}, which num_machines={machines} cannot share out")
    reading.world_size, reading.nodes = processes if processes > 0 else None, machines
    reading.settings["parallel"] = "none" if kind == "NO" else "ddp"
    if kind == "FSDP":
        fsdp = file.section("fsdp_config", "fsdp_")
        read_fsdp(fsdp, reading, version=1, policy="NO_WRAP", least=10**8)
        reading.idle += fsdp.rest(IDLE_IN_FSDP)
    if file.peek("parallelism_config"):
        _read_mesh(file.section("parallelism_config", "parallelism_config_"), reading)
    _read_precision(file, reading, sharded=kind == "FSDP")
    _read_dynamo(file, reading)
    reading.idle += file.rest(_IDLE)
    return reading


def _distributed_type(file: Section) -> str:
    file.word("compute_environment", ["LOCAL_MACHINE"], "LOCAL_MACHINE")
    stated = str(file.peek("distributed_type")).strip().upper()
    if stated == "DEEPSPEED":
        raise BadInput(f"distributed_type is DEEPSPEED, and {NO_DEEPSPEED}")
    if stated not in (*_TYPES, "FALSE"):
        raise BadInput(f"distributed_type is {stated:.80}, and distbench takes only {', '.join(_TYPES)}")
    return file.word("distributed_type", _TYPES, "NO")


def read_fsdp(fsdp: Section, reading: Reading, version: int, policy: str, least: int) -> None:
    """The last three are the defaults, in which accelerate and the Trainer differ."""
    settings = reading.settings
    if fsdp.number("version", version, most=2) == 2:
        settings["parallel"] = "fsdp"
        if str(fsdp.peek("reshard_after_forward")).upper() in STRATEGIES:
            raise BadInput(f"with FSDP2, {fsdp.name('reshard_after_forward')} must be true or false")
        reshards = fsdp.flag("reshard_after_forward", True)
    else:
        reshards = _read_fsdp1_strategy(fsdp, reading)
    fsdp.refuse("ignored_modules", "distbench shards every module")
    fsdp.refuse("activation_checkpointing_offload", "distbench keeps activations on the device")
    if fsdp.flag("activation_checkpointing"):
        settings["checkpointing"] = "full"
    if settings["parallel"] == "ddp":
        fsdp.refuse("offload_params", "distbench offloads only a model that is sharded")
        return
    if not reshards:
        settings["parallel.reshard_after_forward"] = "false"
    if fsdp.flag("offload_params"):
        settings["parallel.cpu_offload"] = "true"
    policy = fsdp.word("auto_wrap_policy", _POLICIES, policy)
    if policy == "TRANSFORMER_BASED_WRAP":
        classes = fsdp.classes("transformer_layer_cls_to_wrap")
        settings["model.wrap"] = f"[{','.join(classes)}]" if classes else "auto"
    elif policy == "SIZE_BASED_WRAP" and (
        least := fsdp.number("min_num_params", least, 0, MAX_WRAP_PARAMETERS)
    ):
        settings |= {"model.wrap": "size", "model.wrap_min_parameters": str(least)}
    else:
        settings["model.wrap"] = "root"


def _read_fsdp1_strategy(fsdp: Section, reading: Reading) -> bool:
    """Returns whether it reshards. The older key wins, as in accelerate."""
    key = "sharding_strategy" if fsdp.peek("sharding_strategy") is not None else "reshard_after_forward"
    if str(fsdp.peek(key)).isdigit():
        strategy = STRATEGIES[fsdp.number(key, 1, most=len(STRATEGIES)) - 1]
    elif str(fsdp.peek(key)).lower() in ("true", "false"):
        strategy = STRATEGIES[not fsdp.flag(key)]
    else:
        strategy = fsdp.word(key, STRATEGIES, STRATEGIES[0])
    if fsdp.name(key) == "fsdp_reshard_after_forward" and strategy != STRATEGIES[0]:
        reading.remarks.append(
            "under FSDP1, `accelerate launch` 1.16 overlooks fsdp_reshard_after_forward and shards fully; "
            f"add `fsdp_sharding_strategy: {strategy}` if your job is to do what the file says"
        )
    reading.settings["parallel"] = "ddp" if strategy == "NO_SHARD" else "fsdp1"
    if strategy.startswith("HYBRID") and reading.nodes > 1:  # on one node it has nothing to replicate over
        reading.settings["parallel"] = "hsdp"
        reading.remarks.append(
            f"{strategy} runs as parallel=hsdp, which is FSDP2 with a replica on each node"
        )
    return strategy in ("FULL_SHARD", "HYBRID_SHARD")


def _read_mesh(mesh: Section, reading: Reading) -> None:
    settings = reading.settings
    if settings["parallel"] != "fsdp":
        raise BadInput("parallelism_config needs distributed_type FSDP with fsdp_version 2")
    if mesh.number("sp_size", 1) > 1:
        raise BadInput(f"{mesh.name('sp_size')} is DeepSpeed's; the nearest is cp_size, or parallel.context")
    replicas, shards, tensor, context = (
        mesh.number(f"{axis}_size", 1) for axis in ("dp_replicate", "dp_shard", "tp", "cp")
    )
    total = replicas * shards * tensor * context
    if total > 1 and reading.world_size not in (None, total):
        raise BadInput(
            f"the sizes in parallelism_config multiply to {total}, and num_processes is {reading.world_size}"
        )
    reading.world_size = total if total > 1 else reading.world_size
    if replicas > 1:
        settings |= {"parallel": "hsdp", "parallel.replicate": str(replicas)}
    if tensor > 1:
        settings |= {"parallel.tensor": str(tensor)}
        reading.remarks.append(
            "distbench's tensor ranks also share out the tokens and the loss, and so take less memory than "
            "transformers' do; parallel.sequence=false is nearer"
        )
    if context > 1:
        settings["parallel.context"] = str(context)
        reading.remarks.append("distbench's context ranks trade heads, where accelerate's pass keys around")
    reading.idle += mesh.rest(_IDLE_IN_MESH)


def _read_precision(file: Section, reading: Reading, sharded: bool) -> None:
    old = "fp16" if file.flag("fp16") else "no"
    mixed = file.word("mixed_precision", ("no", "bf16", "fp16", "fp8"), old)
    read_mixed_precision(mixed, reading, sharded)
    if mixed == "fp8":
        fp8 = file.section("fp8_config", "fp8_")
        if (backend := fp8.word("backend", ("AO", "TE", "MSAMP"), "AO")) != "AO":
            reading.unless_typed["precision"] = (
                f"the fp8 backend is {backend}, and distbench has only torchao's; to measure that or bf16 "
                "instead, add precision=fp8 or precision=bf16"
            )
        reading.idle += fp8.rest()


def read_mixed_precision(mixed: str, reading: Reading, sharded: bool) -> None:
    """Without FSDP, accelerate keeps the weights in fp32 and only autocasts."""
    reading.settings["precision"] = {"no": "fp32", "bf16": "bf16" if sharded else "amp"}.get(mixed, mixed)
    if mixed == "no":
        reading.remarks.append("without mixed precision it is fp32; if you load in bf16, add precision=bf16")
    elif mixed != "bf16" and not sharded:
        reading.remarks.append(f"precision={mixed} computes on half-precision weights, and your job on fp32")


def _read_dynamo(file: Section, reading: Reading) -> None:
    old = file.word("dynamo_backend", BACKENDS, "no")
    dynamo = file.section("dynamo_config", "dynamo_")
    backend = dynamo.word("backend", BACKENDS, old)
    reading.settings["compile"] = "none" if backend == "no" else backend
    if backend != "no":
        reading.settings["compile.scope"] = "block" if dynamo.flag("use_regional_compilation") else "model"
        if backend == "inductor" and (mode := dynamo.word("mode", MODES, "default")) != "default":
            reading.settings["compile.mode"] = mode
        if dynamo.flag("use_dynamic"):
            reading.settings["compile.dynamic"] = "true"
            reading.remarks.append("compile.dynamic=true also varies the length from step to step")
    reading.idle += dynamo.rest(("mode", "use_dynamic", "use_fullgraph", "use_regional_compilation"))
