"""One step of the real model, wrap policy and task on fake tensors, as rank 0 of a fake group."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler
from distbench.config.schema import CompileConfig, Config
from distbench.measure.idle import Reads
from distbench.models.weights import Skeleton
from distbench.parallel.ddp import DDP
from distbench.parallel.strategy import make_strategy
from distbench.plan.ledger import Ledger, Record, Segment
from distbench.plan.stand_ins import SimulatedDDP, gpu_kernels, only_first_shards
from distbench.recipe.shared_memory import WINDOW_BYTES
from distbench.runtime.nested import tensors_in
from distbench.workload.assemble import assemble, make_skeleton
from distbench.workload.tasks import make_task
from distbench.workload.tasks.train import Training
from distbench.workload.workload import Workload

_ENDS = 2  # blocks at each end of a stack, whose prefetching differs from the middle's
_OUTSIDE = "outside"


@dataclass(frozen=True)
class Usage:
    """What one segment of a step holds and does."""

    peak: Counter[str]  # bytes by kind, at the moment when their sum is largest
    streams: Counter[str]  # the most bytes of each stream
    work: Counter[str]


Trace = dict[Segment, Usage]


class _Enough(Exception):
    """Ends a generation whose later passes would all be alike."""


def most_rounds(config: Config) -> int:
    """The first, one that stands for all that follow, and the last if that is unlike them."""
    return 2 if config.trains and config.parallel.sync_micro_steps else 3


def simulate(workload: Workload, whole: bool = False) -> tuple[Trace, set[str]]:
    """Returns the step, and the names of the parameters that it never reads.

    A deep stack of like blocks is run at two small depths. Each segment grows linearly with the depth.
    """
    shallow = 2 * _ENDS
    depth = None if whole else workload.layout.depth
    if depth is None or depth <= 2 * shallow + 1:
        return _trace(workload, None)
    first, unread = _trace(workload, shallow)
    if unread:  # a deeper block may read them
        return _trace(workload, None)
    second, _ = _trace(workload, shallow + 1)

    def extended(at_first: Counter[str], at_second: Counter[str]) -> Counter[str]:
        growth = {key: at_second[key] - at_first[key] for key in (*at_first, *at_second)}
        return Counter({key: at_first[key] + (depth - shallow) * each for key, each in growth.items()})

    nothing = Usage(Counter(), Counter(), Counter())
    trace = {}
    for segment, more in second.items():
        less = first.get(segment, nothing)
        # A block in the middle never holds the most, so only its work counts.
        held = nothing if less is nothing else more
        trace[segment] = Usage(
            extended(less.peak, held.peak),
            extended(less.streams, held.streams),
            extended(less.work, more.work),
        )
    return trace, set()


def _trace(workload: Workload, depth: int | None) -> tuple[Trace, set[str]]:
    config, levers = workload.config, workload.recipe.levers
    on_gpu = config.device != "cpu"
    ledger = Ledger(gloo_buffers=not on_gpu and "shared_memory" not in levers)
    plain = _as_simulated(workload, ledger)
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
            model = assemble(Skeleton(module, weightless), layout, plain, Compiler(plain.config.compile))
        ledger.hold(module.buffers())
        if "shared_memory" in levers:
            window = torch.empty(WINDOW_BYTES // 4)
            ledger.hold([window], "communication")
        _follow_blocks(blocks, ledger)
        ledger.kind = "optimizer"
        task, reads = make_task(model, plain), Reads(module, plain)
        with reads.watching():
            _step(task, plain, ledger)
    return _summarise(ledger.record, config.parallel.cpu_offload), reads.unread(workload.ranks)


def _as_simulated(workload: Workload, ledger: Ledger) -> Workload:
    """Leaves out what needs real tensors. The ledger and the stand-ins account for those parts."""
    config, settings = workload.config, replace(workload.strategy.settings, cpu_offload=False)
    config = replace(
        config, compile=CompileConfig("none"), grad_accum=min(config.grad_accum, most_rounds(config))
    )
    strategy = make_strategy(settings, workload.ranks)
    if isinstance(strategy, DDP):
        strategy = SimulatedDDP(settings, workload.ranks)
        strategy.ledger = ledger
    levers = tuple(
        lever for lever in workload.recipe.levers if lever not in ("compiled_loss", "shared_memory")
    )
    return replace(workload, config=config, strategy=strategy, recipe=replace(workload.recipe, levers=levers))


def _follow_blocks(blocks: dict[str, nn.Module], ledger: Ledger) -> None:
    """Starts a segment as forward enters and leaves each block, and as backward does."""
    stacks = defaultdict(list)
    for path in blocks:
        stacks[path.rpartition(".")[0]].append(path)

    def move(place: str, in_block: bool) -> None:
        if ledger.segment:
            ledger.enter(ledger.segment._replace(place=place, in_block=in_block))

    def follow(block: nn.Module, place: str) -> None:
        def on_gradient(values: Any, in_block: bool) -> None:
            leaves = (tensor for tensor in tensors_in(values) if tensor.grad_fn)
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
    batches = workload.step_batches(0)
    ledger.hold(tensors_in(batches))
    rounds: Counter[str] = Counter()

    @contextmanager
    def mark(phase: str) -> Iterator[None]:
        ledger.kind = "optimizer" if phase == "optimizer" else "activations"
        if phase == "optimizer":
            ledger.hold((weight.grad for weight in task.weights.values()), "gradients")
        ledger.enter(Segment(rounds[phase], phase, _OUTSIDE))
        rounds[phase] += 1
        yield

    def next_pass(logits: Tensor) -> Tensor:
        rounds["forward"] += 1
        if rounds["forward"] > most_rounds(workload.config):
            raise _Enough
        ledger.enter(Segment(rounds["forward"] - 1, "forward", _OUTSIDE))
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
        if workload.config.generates:
            with mark("forward"), suppress(_Enough):
                task.generate(batches[0], next_pass)
        else:
            task.step(batches, mark)
    finally:
        ledger.enter(None)
        if collecting:
            gc.enable()
    if isinstance(task, Training):
        ledger.backdate(tensors_in(task.optimizer.state))


def _summarise(record: Record, offloaded: bool) -> Trace:
    on_host = ("parameters", "gradients", "optimizer") if offloaded else ()
    kinds: Counter[str] = Counter()
    streams: Counter[str] = Counter()
    trace: Trace = {}
    for segment, holding, change in record.changes:
        if holding.kind not in on_host:
            kinds[holding.kind.removeprefix("whole ")] += change
            streams[str(holding.stream)] += change
        if segment is not None:
            usage = trace.setdefault(segment, Usage(Counter(), Counter(), record.work[segment]))
            if kinds.total() > usage.peak.total():
                trace[segment] = usage = replace(usage, peak=kinds.copy())
            usage.streams.__ior__(streams)
    return trace
