"""Decides which levers act on a workload. One that was asked for by name and cannot act is refused."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import nn

from distbench.config.schema import LEVERS, Config
from distbench.data.batches import Batches
from distbench.errors import BadInput
from distbench.models.layout import Layout, untied
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.mesh import REPLICATE
from distbench.parallel.strategy import Strategy
from distbench.recipe import shared_memory
from distbench.recipe.ends import NoPlainHead, find_end, find_label_shift
from distbench.runtime.precision import Precision

_PROBE_LENGTH = 8


@dataclass(frozen=True)
class Recipe:
    levers: tuple[str, ...] = ()  # those that act
    embedding: str | None = None  # paths
    head: str | None = None
    shifted_labels: bool = False
    notes: tuple[str, ...] = ()


def find_recipe(
    config: Config,
    precision: Precision,
    module: nn.Module,
    spare: Callable[[], nn.Module],
    layout: Layout,
    batches: Batches,
    strategy: Strategy,
) -> Recipe:
    """Finds the levers that act. `spare` builds another skeleton, which may be taken apart."""
    if config.recipe == "stock":
        return Recipe()
    embedding = find_end(module, "get_input_embeddings", nn.Embedding)
    head = find_end(module, "get_output_embeddings", nn.Linear)

    @cache
    def shift() -> bool | NoPlainHead:
        if head is None:
            return NoPlainHead("get_output_embeddings() gives no nn.Linear that has one place in the model")
        if batches.custom:
            return NoPlainHead("that is checked only on the batches of a model.kind, not of model.batch")
        length = config.seq_len if config.model.fixed_length else max(config.model.min_seq_len, _PROBE_LENGTH)
        batch = batches.probe(min(length, config.seq_len))
        try:
            return find_label_shift(spare(), head, batch)
        except NoPlainHead as reason:
            return NoPlainHead(str(reason))  # without the traceback, which holds the spare model

    levers: list[str] = []
    world_size, local_size = strategy.ranks.world_size, strategy.ranks.local_size
    training = (lambda: config.trains, "task=train")
    fsdp2 = (lambda: isinstance(strategy, FSDP2), "parallel=fsdp or hsdp")
    on_cpu = (lambda: config.device == "cpu", "device=cpu")
    plain_head = (lambda: isinstance(shift(), bool), "a linear head whose loss is a plain cross-entropy")
    needs: dict[str, list[tuple[Callable[[], object], str]]] = {
        "chunked_loss": [
            training,
            (lambda: not precision.scales_loss, "bf16 or fp32: fp16's loss scale comes too late for it"),
            plain_head,
        ],
        "compiled_loss": [
            (lambda: "chunked_loss" in levers, "tuned.chunked_loss"),
            (lambda: config.compile.name != "none", "a compile back end"),
        ],
        "fused_optimizer": [
            training,
            (
                lambda: config.optimizer == "adamw" or not fsdp2[0](),
                "optimizer=adamw: torch's fused SGD does not take the shards of fsdp and hsdp",
            ),
        ],
        "end_units": [
            training,
            fsdp2,
            (lambda: config.model.wrap != "root", "another model.wrap than root"),
            (lambda: untied(module, [embedding, head]), "an embedding or head that is not tied"),
        ],
        "keep_last_block": [
            training,
            fsdp2,
            (lambda: config.parallel.reshard_after_forward, "parallel.reshard_after_forward"),
            (lambda: set(layout.blocks[-1:]) & set(layout.units), "blocks that are units"),
        ],
        "keep_memory": [on_cpu, (lambda: platform.libc_ver()[0] == "glibc", "glibc")],
        "shared_memory": [
            on_cpu,
            (lambda: fsdp2[0]() and REPLICATE not in strategy.mesh.axes, "parallel=fsdp"),
            (
                lambda: config.parallel.tensor == config.parallel.expert == 1,
                "parallel.tensor and expert at 1",
            ),
            (lambda: 1 < world_size == local_size, "several ranks, all on one host"),
            (lambda: local_size <= shared_memory.MOST_RANKS, f"at most {shared_memory.MOST_RANKS} ranks"),
            (lambda: os.path.isdir(shared_memory.FOLDER), shared_memory.FOLDER),
        ],
    }
    notes = []
    for lever in LEVERS:
        asked = getattr(config.tuned, lever)
        if not (config.tuned.others if asked is None else asked):
            continue
        lack = next((need for need in needs[lever] if not need[0]()), None)
        if lack is None:
            levers.append(lever)
            continue
        need = f"{lack[1]}, and {shift()}" if lack is plain_head else lack[1]
        if asked:
            raise BadInput(f"tuned.{lever}=true needs {need}")
        if lack is plain_head:  # the one cause that the settings do not show
            notes.append(f"tuned.{lever} is off, since it needs {need}")
    if not levers:
        refusal = "no lever of recipe=tuned acts on this run, so it would be the stock one; use recipe=stock"
        raise BadInput(". ".join([refusal, *notes]))
    return Recipe(tuple(levers), embedding, head, "chunked_loss" in levers and shift() is True, tuple(notes))
