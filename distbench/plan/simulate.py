"""One step of the real model, wrap policy and task on fake tensors, as rank 0 of a fake group."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from distbench.compile.compiler import Compiler
from distbench.config.schema import CompileConfig, Config
from distbench.measure.idle import Reads
from distbench.models.weights import Skeleton
from distbench.plan.ledger import Ledger, Record, Stretch
from distbench.plan.stand_ins import BucketedGradients, gpu_kernels, only_first_shards
from distbench.recipe.shared_memory import WINDOW_BYTES
from distbench.runtime.ranks import Ranks
from distbench.workload.prepare import Workload, assemble, make_skeleton
from distbench.workload.tasks import make_task
from distbench.workload.tasks.train import Training

_ENDS = 2  # blocks at each end of a stack, whose prefetching differs from the middle's
_OUTSIDE = "outside"


@dataclass(frozen=True)
class Usage:
    """What one stretch of a step holds and does."""

    peak: Counter[str]  # bytes by kind, at the moment when their sum is largest
    streams: Counter[str]  # the most bytes of each stream
    work: Counter[str]


Trace = dict[Stretch, Usage]


class _Enough(Exception):
    """Ends a generation whose later passes would all be alike."""


def most_rounds(config: Config) -> int:
    """The first, one that stands for all that follow, and the last if that is unlike them."""
    return 2 if config.task == "train" and config.parallel.sync_micro_steps else 3


def simulate(workload: Workload, ranks: Ranks, whole: bool = False) -> tuple[Trace, set[str]]:
    """The step, and the names of the parameters that it never reads.

    A deep stack of like blocks is run at two small depths. Each stretch grows linearly with the depth.
    """
    shallow = 2 * _ENDS
    depth = None if whole else workload.layout.depth
    if depth is None or depth <= 2 * shallow + 1:
        return _trace(workload, ranks, None)
    first, unread = _trace(workload, ranks, shallow)
    if unread:  # a deeper block may read them
        return _trace(workload, ranks, None)
    second, _ = _trace(workload, ranks, shallow + 1)

    def extended(at_first: Counter[str], at_second: Counter[str]) -> Counter[str]:
        slopes = {key: at_second[key] - at_first[key] for key in (*at_first, *at_second)}
        return Counter({key: at_first[key] + (depth - shallow) * slope for key, slope in slopes.items()})

    nothing = Usage(Counter(), Counter(), Counter())
    trace = {}
    for stretch, more in second.items():
        less = first.get(stretch, nothing)
        # A block in the middle never holds the most, so only its work counts.
        held = nothing if less is nothing else more
        trace[stretch] = Usage(
            extended(less.peak, held.peak),
            extended(less.streams, held.streams),
            extended(less.work, more.work),
        )
    return trace, set()


def _trace(workload: Workload, ranks: Ranks, depth: int | None) -> tuple[Trace, set[str]]:
    config, levers = workload.config, workload.tuning.levers
    on_gpu = config.device != "cpu"
    ledger = Ledger(gloo_buffers=not on_gpu and "shared_memory" not in levers)
    plain = _as_simulated(workload)
    skeleton, layout = make_skeleton(plain, depth)
    module = skeleton.module
    blocks = {path: module.get_submodule(path) for path in layout.blocks}
    shapes = {name: (p.shape, p.dtype) for name, p in module.named_parameters(remove_duplicate=False)}

    def weightless(name: str) -> Tensor:
        with ledger.fake:
            value = torch.empty(shapes[name][0], dtype=shapes[name][1])
        ledger.hold([value])
        return value

    with ledger.watching(), gpu_kernels() if on_gpu else nullcontext():
        with only_first_shards():
            model = assemble(
                Skeleton(module, weightless), layout, plain, ranks, Compiler(plain.config.compile)
            )
        ledger.hold(module.buffers())
        if config.parallel.name == "ddp":
            model = BucketedGradients(model, ledger)
        if "shared_memory" in levers:
            window = torch.empty(WINDOW_BYTES // 4)
            ledger.hold([window], "communication")
        _follow_blocks(blocks, ledger)
        ledger.kind = "optimizer"
        task, reads = make_task(model, plain), Reads(module, workload)
        with reads.watching():
            _step(task, plain, ledger)
    return _summarise(ledger.record, config.parallel.cpu_offload), reads.unread(ranks)


def _as_simulated(workload: Workload) -> Workload:
    """Without what needs real tensors. The ledger and the stand-ins account for those parts."""
    config, parallel = workload.config, workload.config.parallel
    name = "none" if parallel.name == "ddp" else parallel.name
    config = replace(
        config,
        compile=CompileConfig("none"),
        parallel=replace(parallel, name=name, cpu_offload=False),
        grad_accum=min(config.grad_accum, most_rounds(config)),
    )
    levers = tuple(
        lever for lever in workload.tuning.levers if lever not in ("compiled_loss", "shared_memory")
    )
    return replace(workload, config=config, tuning=replace(workload.tuning, levers=levers))


def _follow_blocks(blocks: dict[str, nn.Module], ledger: Ledger) -> None:
    """Starts a stretch as forward enters and leaves each block, and as backward does."""
    stacks = defaultdict(list)
    for path in blocks:
        stacks[path.rpartition(".")[0]].append(path)

    def move(place: str, in_block: bool) -> None:
        if ledger.stretch:
            ledger.enter(ledger.stretch._replace(place=place, in_block=in_block))

    def follow(block: nn.Module, place: str) -> None:
        def on_gradient(values: Any, in_block: bool) -> None:
            leaves = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.grad_fn)
            if (first := next(leaves, None)) is not None:
                first.register_hook(lambda _: move(place, in_block))

        def before(_: nn.Module, inputs: Any) -> None:
            move(place, True)
            if place.endswith(" 0"):  # elsewhere the next block follows at once
                on_gradient(inputs, False)

        def after(_: nn.Module, _inputs: Any, output: Any) -> None:
            move(place, False)
            on_gradient(output, True)

        block.register_forward_pre_hook(before)
        block.register_forward_hook(after)

    for stack, paths in stacks.items():
        for index, path in enumerate(paths):
            # Counted from the nearer end, so that a place means the same at every depth.
            follow(blocks[path], f"{stack} {index - len(paths) if index >= len(paths) - _ENDS else index}")


def _step(task: Any, workload: Workload, ledger: Ledger) -> None:
    ledger.kind = "activations"
    batches = workload.step_batches(0, 0)
    ledger.hold(tree_leaves(batches))
    rounds: Counter[str] = Counter()

    @contextmanager
    def mark(phase: str) -> Iterator[None]:
        ledger.kind = "optimizer" if phase == "optimizer" else "activations"
        if phase == "optimizer":
            ledger.hold((weight.grad for weight in task.weights.values()), "gradients")
        ledger.enter(Stretch(rounds[phase], phase, _OUTSIDE))
        rounds[phase] += 1
        yield

    def next_pass(logits: Tensor) -> Tensor:
        rounds["forward"] += 1
        if rounds["forward"] > most_rounds(workload.config):
            raise _Enough
        ledger.enter(Stretch(rounds["forward"] - 1, "forward", _OUTSIDE))
        return logits

    if (
        isinstance(task, Training)
        and workload.config.device != "cpu"
        and not task.optimizer.defaults["fused"]
    ):
        task.optimizer.param_groups[0]["foreach"] = True  # as torch chooses on a GPU
    collecting = gc.isenabled()
    gc.collect(0)
    gc.disable()  # as in a timed step
    try:
        if workload.config.task == "generate":
            with mark("forward"), suppress(_Enough):
                task.generate(batches[0], next_pass)
        else:
            task.step(batches, mark)
    finally:
        ledger.enter(None)
        if collecting:
            gc.enable()
    if isinstance(task, Training):
        ledger.backdate(tree_leaves(list(task.optimizer.state.values())))


def _summarise(record: Record, offloaded: bool) -> Trace:
    on_host = ("parameters", "gradients", "optimizer") if offloaded else ()
    kinds: Counter[str] = Counter()
    streams: Counter[str] = Counter()
    trace: Trace = {}
    for stretch, holding, change in record.changes:
        if holding.kind not in on_host:
            kinds[holding.kind.removeprefix("whole ")] += change
            streams[str(holding.stream)] += change
        if stretch is not None:
            usage = trace.setdefault(stretch, Usage(Counter(), Counter(), record.work[stretch]))
            if kinds.total() > usage.peak.total():
                trace[stretch] = usage = replace(usage, peak=kinds.copy())
            usage.streams.__ior__(streams)
    return trace
