"""What a target cannot express, and the nearest config that it can."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from distbench.config.keys import set_keys
from distbench.config.live_keys import LOOP_LEVERS, LOSS_LEVERS
from distbench.config.rules import parse_config
from distbench.config.schema import Config, TunedConfig
from distbench.trainers.from_accelerate import BACKENDS

TARGETS = ("accelerate", "trainer", "python")
_UNSHARDED = {
    "parallel.replicate": None,
    "parallel.reshard_after_forward": True,
    "parallel.cpu_offload": False,
}


@dataclass(frozen=True)
class Gap:
    asked: str  # KEY=VALUE
    instead: str  # what the target does
    changes: dict[str, Any]  # by dotted keys
    remedy: str = ""  # unless `parallelize` simply takes the key


def find_gaps(config: Config, levers: list[str], world_size: int, target: str) -> list[tuple[Gap, Config]]:
    """Each with the config that is left without it and without those before it."""
    found = []
    for find in (_levers, _degrees, _strategy, _precision, _checkpointing, _compiling):
        if target == "python" and find not in (_levers, _precision):
            continue
        for gap in list(find(config, target, world_size, levers)):
            config = _changed(config, gap.changes)
            found.append((gap, config))
    return found


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    values = asdict(config)
    set_keys(values, changes)
    return parse_config(values)


def _levers(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    """From the last, since a lever may need one before it."""
    kept = ["fused_optimizer"] if target == "trainer" and config.optimizer == "adamw" else []
    # parallelize probes a loss only on short rows of a model of transformers.
    own_loss = LOSS_LEVERS if config.model.build or config.model.fixed_length else ()
    lost = [lever for lever in levers if (lever in own_loss if target == "python" else lever not in kept)]
    left = list(levers)
    for lever in reversed(lost):
        left.remove(lever)
        tuned = TunedConfig(**dict.fromkeys(left, True), others=not left)
        changes = {"recipe": "tuned" if left else "stock", "tuned": asdict(tuned)}
        instead = "left out"
        if lever == "end_units":
            instead += ", although accelerate 1.16 makes much the same units by itself"
        remedy = "write it into the model's own forward" if lever in own_loss else LOOP_LEVERS.get(lever, "")
        yield Gap(f"tuned.{lever}=true", instead, changes, remedy)


def _degrees(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    parallel, more = config.parallel, "left out, so those ranks take batches of their own"
    if parallel.expert > 1:
        yield Gap(
            f"parallel.expert={parallel.expert}", "FSDP gathers all the experts", {"parallel.expert": 1}
        )
    shards = world_size // (parallel.replicate or 1) // parallel.ranks_a_batch
    launch = "the file of `--to accelerate` has it, and so does distbench.parallelize" * (shards > 1)
    if parallel.context > 1 and (target == "trainer" or (shards == 1 and (parallel.replicate or 1) > 1)):
        yield Gap(f"parallel.context={parallel.context}", more, {"parallel.context": 1}, launch)
    # accelerate refuses a mesh that leaves FSDP nothing to shard over.
    if parallel.tensor > 1 and (target == "trainer" or shards * parallel.context == 1):
        changes = {"parallel.tensor": 1, "parallel.sequence": True}
        yield Gap(f"parallel.tensor={parallel.tensor}", more, changes, launch)
    elif parallel.tensor > 1 and parallel.sequence:
        yield Gap("parallel.sequence=true", "tensor ranks each keep all tokens", {"parallel.sequence": False})


def _strategy(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    parallel = config.parallel
    asked = f"parallel={parallel.name}"
    whole = _UNSHARDED | {
        "model.wrap": "auto",
        "model.wrap_min_parameters": type(config.model).wrap_min_parameters,
    }
    if world_size == 1 and parallel.name != "none":
        alone = {
            "parallel.name": "none",
            "parallel.find_unused_parameters": False,
            "parallel.sync_micro_steps": True,
        }
        yield Gap(asked, "one process wraps nothing", whole | alone)
    elif parallel.name == "hsdp" and parallel.replicate == world_size:
        yield Gap(asked, "replicas of one rank each are DDP", whole | {"parallel.name": "ddp"})
    else:
        if parallel.name == "hsdp" and target == "trainer":
            changes = {"parallel.name": "fsdp", "parallel.replicate": None}
            remedy = "the file of `--to accelerate` has it, and so does distbench.parallelize"
            yield Gap(asked, "FSDP shards over all ranks", changes, remedy)
        if parallel.find_unused_parameters and parallel.traits.shards:
            yield Gap(
                "parallel.find_unused_parameters=true", "left out", {"parallel.find_unused_parameters": False}
            )


def _precision(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    asked, shards = f"precision={config.precision}", config.parallel.traits.shards
    if not shards and config.precision in ("bf16", "fp8", *(["fp16"] if target == "python" else [])):
        remedy = "use parallel=fsdp, whose shards are the fp32 master weights"
        yield Gap(asked, "fp32 weights under autocast, which is precision=amp", {"precision": "amp"}, remedy)
    elif target != "python" and shards and config.precision == "amp":
        yield Gap(asked, "FSDP gathers the weights in bf16", {"precision": "bf16"})
    elif target == "trainer" and config.precision == "fp8":
        yield Gap(asked, "bf16", {"precision": "bf16"})


def _checkpointing(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    if config.checkpointing in ("selective", "alternate"):
        yield Gap(f"checkpointing={config.checkpointing}", "checkpointing=full", {"checkpointing": "full"})
    if config.checkpoint_share != 1:
        yield Gap(f"checkpoint_share={config.checkpoint_share:g}", "every block", {"checkpoint_share": 1})
    if target == "accelerate" and config.checkpointing != "none" and not checkpoints_by_unit(config):
        remedy = "call model.gradient_checkpointing_enable(), or give distbench.parallelize that key"
        yield Gap("checkpointing=full", "left out", {"checkpointing": "none"}, remedy)


def checkpoints_by_unit(config: Config) -> bool:
    """accelerate checkpoints what its wrap policy matches, which must therefore be the blocks."""
    return config.parallel.traits.shards and config.model.wrap not in ("size", "root")


def _compiling(config: Config, target: str, world_size: int, levers: list[str]) -> Iterator[Gap]:
    compile_ = config.compile
    if compile_.name == "none":
        return
    if compile_.name not in BACKENDS:
        yield Gap(f"compile={compile_.name}", "inductor", {"compile.name": "inductor"})
    if compile_.cpp_wrapper:
        yield Gap("compile.cpp_wrapper=true", "left out", {"compile.cpp_wrapper": False})
    if methods := config.model.eager_methods:
        yield Gap(f"model.eager_methods=[{','.join(methods)}]", "left out", {"model.eager_methods": []})
    if config.model.eager_random:
        yield Gap("model.eager_random=true", "left out", {"model.eager_random": False})
    if target == "trainer" and compile_.dynamic:
        yield Gap(
            "compile.dynamic=true", "torch recompiles once for a new length", {"compile.dynamic": False}
        )
    if target == "trainer" and compile_.scope == "block":
        instead = "the whole model is compiled, which takes longer and has graph breaks that no plan prices"
        remedy = 'distbench.parallelize(model, "compile.scope=block"), or the file of `--to accelerate`'
        yield Gap("compile.scope=block", instead, {"compile.scope": "model"}, remedy)
