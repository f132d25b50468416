"""One step of the real model, wrap policy and task on fake tensors, as rank 0 of a fake group."""

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from distbench.compile.compiler import Compiler
from distbench.config.schema import CompileConfig, Config
from distbench.measure.idle import Reads
from distbench.models.cuts import cuts_of, part_shape
from distbench.models.weights import Skeleton, names_of_parameters
from distbench.parallel.ddp import DDP
from distbench.parallel.mesh import CONTEXT, LINES, TENSOR
from distbench.parallel.strategy import make_strategy
from distbench.plan.depths import Trace, Usage, extend, find_groups
from distbench.plan.ledger import Ledger, Record, Segment
from distbench.plan.scans import Costs, folded_scans
from distbench.plan.stand_ins import SimulatedDDP, gpu_kernels, only_first_shards, without_writebacks
from distbench.recipe.window import window_bytes
from distbench.runtime.nested import tensors_in
from distbench.runtime.resources import trim_heap
from distbench.transforms import checkpointing
from distbench.workload.assemble import assemble, make_skeleton
from distbench.workload.tasks import make_task
from distbench.workload.tasks.train import Training
from distbench.workload.workload import Workload

_OUTSIDE = "outside"
_MIXTURE = re.compile("expert|moe|router")
BALANCED = "routing is planned as balanced, so every expert gets as many tokens; a real router is less even"
PLAIN_SCANS = (
    "the recurrent layers are planned as transformers' PyTorch code; a run uses fused kernels instead "
    "where flash-linear-attention or mamba-ssm is installed"
)


class _Enough(Exception):
    """Ends a generation whose later passes would all be alike."""


class _Unread(Exception):
    """A shallow stack leaves a parameter unread, which a deeper block may read."""


def most_rounds(config: Config) -> int:
    """The first, one that stands for all that follow, and the last if that is unlike them."""
    alike = config.parallel.sync_micro_steps and config.parallel.tensor == config.parallel.expert == 1
    keeps_whole = config.recipe == "tuned" and not config.parallel.reshard_after_forward  # until the last
    return 2 if config.trains and alike and not keeps_whole else 3


def simulate(workload: Workload, whole: bool = False) -> tuple[Trace, set[str]]:
    """Returns the step, and the names of the parameters that it never reads.

    A deep stack whose blocks repeat is run at small depths. `whole` runs every block and chunk of a scan.
    """
    if whole:
        return _trace(workload, None, None)
    scans: Costs = {}
    pattern, share = workload.layout.pattern, workload.config.checkpoint_share

    def shallow(checkpointed: int, others: int) -> Trace:
        depth = checkpointed + others
        trace, unread = _trace(_with_share(workload, checkpointed / depth), depth, scans)
        if unread:
            raise _Unread
        return trace

    if pattern and (groups := find_groups(pattern, checkpointing.count_of(pattern.depth, share))):
        with suppress(_Unread):
            return extend(groups, shallow), set()
    return _trace(workload, None, scans)


def _with_share(workload: Workload, share: float) -> Workload:
    own = checkpointing.of_first_blocks(workload.config.checkpointing, share)
    transforms = [own if each.stage == own.stage else each for each in workload.transforms]
    return replace(workload, transforms=transforms)


def assumptions(trace: Trace, workload: Workload) -> list[str]:
    """Notes on where a real run may differ from the simulated one."""
    done = {key for usage in trace.values() for key in usage.work}
    has_experts = any(_MIXTURE.search(names[0]) for names in workload.parameter_shapes)
    routes = "choices by topk" in done or (has_experts and any(key.startswith("choices by") for key in done))
    routes = routes and workload.config.routing != "balanced"  # which has a note of its own
    return [BALANCED] * routes + [PLAIN_SCANS] * ("scans" in done and workload.config.device != "cpu")


def _trace(workload: Workload, depth: int | None, scans: Costs | None) -> tuple[Trace, set[str]]:
    config, levers = workload.config, workload.recipe.levers
    on_gpu = config.device != "cpu"
    through_gloo = () if on_gpu else (TENSOR, CONTEXT) if "shared_memory" in levers else LINES
    ledger = Ledger(through_gloo, config.generates, workload.strategy.mesh)
    plain = _as_simulated(workload, ledger)
    skeleton, layout = make_skeleton(plain, depth)
    module = skeleton.module
    blocks = {path: module.get_submodule(path) for path in layout.blocks}
    shapes = {name: (p.shape, p.dtype) for name, p in module.named_parameters(remove_duplicate=False)}
    tied = [names[0] for names in names_of_parameters(module).values() if len(names) > 1]

    def weightless(name: str) -> Tensor:
        with ledger.fake:
            value = torch.empty(shapes[name][0], dtype=shapes[name][1])
        ledger.hold([value])
        return value

    with _one_thread(), without_writebacks(), ledger.watching(), gpu_kernels() if on_gpu else nullcontext():
        with only_first_shards():
            model = assemble(Skeleton(module, weightless), layout, plain, Compiler(plain.config.compile))
        ledger.hold(module.buffers())
        cuts = cuts_of(module)
        ledger.tied_shapes = {part_shape(shapes[name][0], cuts.get(name, ())) for name in tied}
        if "shared_memory" in levers:
            window = torch.empty(window_bytes(workload.ranks.world_size) // 4)
            ledger.hold([window], "communication")
        _follow_blocks(blocks, ledger)
        ledger.kind = "optimizer"
        task, reads = make_task(model, plain), Reads(module, plain)
        with reads.watching(), folded_scans(module, ledger, scans), ledger.counting_needed(module):
            _step(task, plain, ledger)
    return _summarise(ledger.record, config.parallel.cpu_offload), reads.unread(workload.ranks)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The few real operators are small, and the other threads would spin between them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
    levers = tuple(lever for lever in workload.recipe.levers if lever != "compiled_loss")
    return replace(workload, config=config, strategy=strategy, recipe=replace(workload.recipe, levers=levers))


def _follow_blocks(blocks: dict[str, nn.Module], ledger: Ledger) -> None:
    """Starts a segment as forward enters and leaves each block, and as backward does."""
    stacks = defaultdict(list)
    for path in blocks:
        stacks[path.rpartition(".")[0]].append(path)

    def follow(block: nn.Module, stack: str, index: int) -> None:
        def move(in_block: bool) -> None:
            trim_heap()  # freed masks and indices, which are real, would otherwise pile up over the blocks
            if ledger.segment:
                ledger.enter(ledger.segment._replace(place=stack, block=index, in_block=in_block))

        def on_gradient(values: Any, in_block: bool) -> None:
            leaves = (tensor for tensor in tensors_in(values) if tensor.grad_fn)
            if (first := next(leaves, None)) is not None:
                first.register_hook(lambda _: move(in_block))

        def before(_: nn.Module, inputs: Any) -> None:
            move(True)
            if index == 0:  # elsewhere the next block follows at once
                on_gradient(inputs, False)

        def after(_: nn.Module, _inputs: Any, output: Any) -> None:
            move(False)
            on_gradient(output, True)

        block.register_forward_pre_hook(before)
        block.register_forward_hook(after)

    for stack, paths in stacks.items():
        for index, path in enumerate(paths):
            follow(blocks[path], stack, index)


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
        for group in task.optimizer.param_groups:
            group["foreach"] = True  # as torch chooses on a GPU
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
        ledger.backdate(tensors_in(task.optimizer.state), "optimizer")


def _summarise(record: Record, offloaded: bool) -> Trace:
    on_host = ("parameters", "gradients", "optimizer") if offloaded else ()
    kinds: Counter[str] = Counter()
    streams: Counter[str] = Counter()
    trace: Trace = {}
    for segment, changes in groupby(record.changes, itemgetter(0)):
        usage = trace.get(segment) if segment else None
        peak, most = (usage.peak, usage.streams) if usage else (Counter[str](), Counter[str]())
        level, highest = kinds.total(), peak.total()
        for index, (_, holding, change) in enumerate(changes):
            stream = str(holding.stream)
            if holding.kind not in on_host:
                kinds[holding.kind.removeprefix("whole ")] += change
                streams[stream] += change
                level += change
            if level > highest:
                peak, highest = kinds.copy(), level
            if index == 0:
                most |= streams
            elif streams[stream] > most[stream]:
                most[stream] = streams[stream]
        if segment is not None:
            trace[segment] = Usage(peak, most, record.work[segment])
    return trace
