"""Decides which levers act on a workload. One that was asked for by name and cannot act is refused."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from torch import nn

from distbench.config.schema import LEVERS, Config
from distbench.data.batches import Batches
from distbench.errors import BadInput
from distbench.models.layout import Layout, untied
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.mesh import REPLICATE
from distbench.parallel.strategy import Strategy
from distbench.recipe import window
from distbench.recipe.ends import HeadLoss, NoPlainHead, find_end, find_loss
from distbench.runtime.precision import Precision
from distbench.runtime.resources import has_glibc

_PROBE_LENGTH = 8
LEAST_CHUNK_TOKENS = 256  # of the loss; each chunk streams the whole weight three times
ALIGNED_COLUMNS = 8  # 16 bytes in half precision, which the fastest products of a GPU need


@dataclass(frozen=True)
class Recipe:
    levers: tuple[str, ...] = ()  # those that act
    embedding: str | None = None  # paths
    head: str | None = None
    loss: HeadLoss = field(default_factory=HeadLoss)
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
    def loss() -> HeadLoss | NoPlainHead:
        if head is None:
            return NoPlainHead("get_output_embeddings() gives no nn.Linear that has one place in the model")
        if batches.custom and not config.model.batch:  # a user's live model
            return NoPlainHead(
                "that is checked only for a language model of transformers that takes any length"
            )
        if batches.custom:
            return NoPlainHead("that is checked only on the batches of a model.kind, not of model.batch")
        length = config.seq_len if config.model.fixed_length else max(config.model.min_seq_len, _PROBE_LENGTH)
        batch = batches.probe(min(length, config.seq_len))
        try:
            return find_loss(spare(), head, batch)
        except NoPlainHead as reason:
            return NoPlainHead(str(reason))  # without the traceback, which holds the spare model

    levers: list[str] = []
    parallel = config.parallel
    world_size, local_size = strategy.ranks.world_size, strategy.ranks.local_size
    training = (lambda: config.trains, "task=train")
    fsdp2 = (lambda: isinstance(strategy, FSDP2), "parallel=fsdp or hsdp")
    on_cpu = (lambda: config.device == "cpu", "device=cpu")
    plain_head = (lambda: isinstance(loss(), HeadLoss), "a linear head whose loss is a plain cross-entropy")
    one_line = (lambda: fsdp2[0]() and REPLICATE not in strategy.mesh.axes, "parallel=fsdp")
    uncut = (lambda: parallel.tensor == parallel.expert == 1, "parallel.tensor and expert at 1")
    chunked = (lambda: "chunked_loss" in levers, "tuned.chunked_loss")
    compiles = (lambda: config.compile.name != "none", "a compile back end")
    by_block = config.compile.scope == "block" and layout.blocks
    needs: dict[str, list[tuple[Callable[[], object], str]]] = {
        "chunked_loss": [
            training,
            (lambda: not precision.scales_loss, "bf16 or fp32: fp16's loss scale comes too late for it"),
            plain_head,
        ],
        "compiled_loss": [chunked, compiles],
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
            (lambda: parallel.reshard_after_forward, "parallel.reshard_after_forward"),
            (lambda: set(layout.blocks[-1:]) & set(layout.units), "blocks that are units"),
        ],
        "keep_memory": [on_cpu, (has_glibc, "glibc")],
        "shared_memory": [
            on_cpu,
            one_line,
            uncut,
            (lambda: 1 < world_size == local_size, "several ranks, all on one host"),
            (lambda: local_size <= window.MOST_RANKS, f"at most {window.MOST_RANKS} ranks"),
            (lambda: os.path.isdir(window.FOLDER), window.FOLDER),
        ],
        "labelled_only": [
            chunked,
            (
                lambda: batches.ragged or batches.kind in ("masked_lm", "image_text_to_text"),
                "tokens without a label, as padded or packed examples, masked text and images have them",
            ),
            (
                lambda: config.rows * config.seq_len // parallel.context > LEAST_CHUNK_TOKENS,
                f"more than one chunk of {LEAST_CHUNK_TOKENS} tokens in a micro-step",
            ),
        ],
        "padded_head": [
            chunked,
            (lambda: config.device == "cuda", "device=cuda"),
            (lambda: precision.products.itemsize == 2, "products in half precision"),
            (
                lambda: module.get_parameter(f"{head}.weight").shape[0] % (ALIGNED_COLUMNS * parallel.tensor),
                f"a vocabulary that is no multiple of {ALIGNED_COLUMNS} on each tensor rank",
            ),
        ],
        "recompute_pointwise": [
            training,
            (lambda: config.compile.name == "inductor", "compile=inductor"),
            (
                lambda: config.checkpointing == "none" or config.checkpoint_share < 1,
                "blocks without checkpointing",
            ),
        ],
        "optimizer_in_backward": [
            training,
            one_line,  # HSDP holds every unit's gradient to the end of backward
            uncut,
            (lambda: layout.units, "several units"),
            (
                lambda: not compiles[0]() or (by_block and not layout.has_units_in_blocks),
                "units outside the compiled graphs, since it counts their calls",
            ),
            (lambda: config.grad_accum == 1, "grad_accum=1, since accumulating keeps every gradient anyway"),
            (lambda: not config.max_grad_norm, "no max_grad_norm, since clipping takes all gradients"),
            (lambda: not precision.scales_loss, "bf16 or fp32: fp16 skips a step if any gradient overflows"),
            (lambda: not parallel.cpu_offload, "no parallel.cpu_offload"),
        ],
        "keep_gathered": [
            training,
            fsdp2,
            (lambda: not parallel.reshard_after_forward, "parallel.reshard_after_forward=false"),
            (lambda: config.grad_accum > 1, "grad_accum above 1"),
        ],
        "direct_collectives": [(lambda: "shared_memory" in levers, "tuned.shared_memory")],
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
        need = f"{lack[1]}, and {loss()}" if lack is plain_head else lack[1]
        if asked:
            raise BadInput(f"tuned.{lever}=true needs {need}")
        if lack is plain_head:  # the one cause that the settings do not show
            notes.append(f"tuned.{lever} is off, since it needs {need}")
    if not levers:
        refusal = "no lever of recipe=tuned acts on this run, so it would be the stock one; use recipe=stock"
        raise BadInput(". ".join([refusal, *notes]))
    found = loss() if "chunked_loss" in levers else HeadLoss()
    assert isinstance(found, HeadLoss)
    return Recipe(tuple(levers), embedding, head, found, tuple(notes))
