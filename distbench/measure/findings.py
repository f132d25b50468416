"""Why a run is slow: the rules that turn its figures into findings. docs/method.md lists their thresholds."""

from collections.abc import Iterator, Sequence
from statistics import median, median_low

from distbench.config.degrees import divisors
from distbench.config.schema import Config
from distbench.measure.profile import Traced, own_ms
from distbench.measure.timing import TimedStep
from distbench.results.health import is_light, too_small_a_step
from distbench.results.record import Arm, Bottleneck, Result

_STRAGGLING = 1.25  # times the typical rank's own work
_STRAGGLER_SHARE = 0.1  # of the step; a rank that does little can do a quarter more by chance
_EXPOSED_SHARE = 0.25
_OPTIMIZER_SHARE = 0.3
_SMALL_CPU_MS = 50
_LARGER = 4  # how many times as large a step is worth trying
_MOST_NAMED = 3


def faster_arm(result: Result) -> tuple[str, Arm]:
    return min(result.arms().items(), key=lambda named: named[1].step_ms or 0)


def allocator_retries(steps: Sequence[dict[str, TimedStep]], config: Config) -> Iterator[Bottleneck]:
    for name in config.arms:
        if slowed := sum(any(step[name].retries_by_rank) for step in steps):
            yield Bottleneck(
                "allocator_retries",
                f"the allocator freed its cache and retried in {slowed} of the {len(steps)} {name} steps, "
                "which slows them",
                "lower batch_size, or set PYTORCH_ALLOC_CONF=expandable_segments:True",
            )


def small_gpu_step(result: Result) -> Iterator[Bottleneck]:
    memory, (_, arm) = result.environment.get("device_memory_bytes"), faster_arm(result)
    if memory and "batch_size" not in result.chosen:
        used = max(each.peak_memory_bytes or 0 for each in result.arms().values())
        for note in too_small_a_step(arm.step_ms, arm.mfu, used / memory):
            yield Bottleneck("small_step", *note.split("; ", 1))


def small_cpu_step(result: Result, config: Config) -> Iterator[Bottleneck]:
    _, arm = faster_arm(result)
    if (
        config.device == "cpu"
        and arm.step_ms
        and arm.step_ms < _SMALL_CPU_MS
        and is_light(arm.step_ms, arm.mfu)
    ):
        load = f" at {arm.mfu:.1%} MFU" if arm.mfu else ""
        full = ", or size=full" if config.size == "tiny" else ""
        yield Bottleneck(
            "small_step",
            f"a step of {arm.step_ms:,.1f} ms{load} is too small to measure more than Python's overhead",
            f"try batch_size={_LARGER * config.rows}{full}",
        )


def graph_breaks(result: Result, has_blocks: bool) -> Iterator[Bottleneck]:
    seen = result.compile
    if not seen or not seen.graph_breaks:
        return
    places = [f"{line} ({reason})" for line, reason in seen.graph_break_lines.items()]
    where = f" at {_some(places)}" if places else f" ({_some(list(seen.graph_break_reasons))})"
    rewrite = "rewrite what breaks them, which TORCH_LOGS=graph_breaks explains"
    yield Bottleneck(
        "graph_breaks",
        f"the graphs break{where}, so {seen.graphs} pieces were compiled, with Python between them",
        f"try compile.scope=block, or {rewrite}"
        if seen.scope == "model" and has_blocks
        else f"{rewrite}, or use compile=none if the speed-up is small",
    )


def from_traces(traces: Sequence[Traced], result: Result, config: Config) -> list[Bottleneck]:
    """What holds in every one of the faster arm's traced steps, since any single step may be unlucky."""
    if not all(traced.saw_device for traced in traces):
        return []
    step = f"a traced {faster_arm(result)[0]} step"
    return [
        *_stragglers(traces, step, result),
        *_exposed_communication(traces, step, result, config),
        *_optimizer(traces, step, config),
    ]


def _slow_ranks(traced: Traced) -> set[int]:
    typical = median_low(map(own_ms, traced.by_rank))  # the lower one, or of two ranks neither stands out
    least = max(_STRAGGLING * typical, typical + _STRAGGLER_SHARE * traced.slowest.step_ms)
    return {rank for rank, step in enumerate(traced.by_rank) if own_ms(step) >= least}


def _stragglers(traces: Sequence[Traced], step: str, result: Result) -> Iterator[Bottleneck]:
    if not (slow := set.intersection(*map(_slow_ranks, traces))):
        return
    hosts, load = result.environment["hosts"], result.expert_load
    own = [median(own_ms(traced.by_rank[rank]) for traced in traces) for rank in range(len(hosts))]
    worst, *others = sorted(slow, key=lambda rank: -own[rank])
    too = f", and {len(others)} more rank(s) are slow too" if others else ""
    remedy = f"look for other load or a throttled device on {_some(sorted({hosts[rank] for rank in slow}))}"
    if load and (load.busiest_rank or 0) >= _STRAGGLING:
        remedy = (
            f"the router sends a rank up to {load.busiest_rank:.2f} times its share of the tokens, so try "
            f"routing=balanced before you {remedy}"
        )
    yield Bottleneck(
        "straggler",
        f"rank {worst} on {hosts[worst]} holds the others up: it needs {own[worst]:,.1f} ms for its own work "
        f"in {step}, and a typical rank {median_low(own):,.1f} ms{too}",
        f"{remedy}; profile=true writes trace-rank{worst}.json",
    )


def _exposed_communication(
    traces: Sequence[Traced], step: str, result: Result, config: Config
) -> Iterator[Bottleneck]:
    # The other ranks' time in a collective includes waiting for this one.
    shares = [min(each.exposed_communication_ms / each.step_ms for each in t.by_rank) for t in traces]
    if min(shares) < _EXPOSED_SHARE or len(traces[0].by_rank) == 1:
        return
    keys = _against_communication(result, config)
    yield Bottleneck(
        "exposed_communication",
        f"communication that no computation hides takes {median(shares):.0%} of {step}, "
        "even on the rank that waits least",
        f"if memory allows, try {' or '.join(keys)}",
    )


def _against_communication(result: Result, config: Config) -> list[str]:
    parallel, keys = config.parallel, []
    traffic = (result.sharding and result.sharding.axis_bytes) or {}
    # What these axes send grows with the batch, so only a lower degree helps.
    if (axis := max(traffic, key=traffic.__getitem__, default="")) in parallel.degrees:
        return [f"parallel.{axis}={divisors(parallel.degrees[axis])[-2]}"]
    if config.trains and config.grad_accum > 1 and parallel.sync_micro_steps:
        keys.append("parallel.sync_micro_steps=false")
    if parallel.traits.shards and not config.trains and parallel.expert == 1:
        keys.append("parallel=none")
    elif parallel.traits.shards and parallel.reshard_after_forward:
        keys.append("parallel.reshard_after_forward=false")
    replica = parallel.ranks_a_batch * parallel.expert
    if (
        parallel.name == "fsdp"
        and result.environment["nodes"] > 1
        and replica < len(result.environment["hosts"])
    ):
        keys.append("parallel=hsdp")
    return [*keys, f"batch_size={2 * config.rows}"]


def _optimizer(traces: Sequence[Traced], step: str, config: Config) -> Iterator[Bottleneck]:
    shares = [(traced.slowest.optimizer_ms or 0) / traced.slowest.step_ms for traced in traces]
    if min(shares) < _OPTIMIZER_SHARE:
        return
    keys = ["parallel.cpu_offload=false"] if config.parallel.cpu_offload else []
    if config.recipe == "stock":
        keys.append("recipe=tuned, which fuses it")
    if not config.parallel.cpu_offload or config.parallel.traits.accumulates_offloaded:
        keys.append(f"grad_accum={_LARGER * config.grad_accum}, which runs it less often")
    yield Bottleneck(
        "optimizer", f"the optimizer takes {median(shares):.0%} of {step}", f"try {', or '.join(keys)}"
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
