"""Results with chosen figures, for what reads results. Their config is the real one."""

import copy
import itertools
import json
import random
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from statistics import median

from distbench.config.compose import load_config
from distbench.results.record import (
    Accuracy,
    Arm,
    Compilation,
    Failure,
    ModelFacts,
    RankFigures,
    Result,
    Sharding,
)
from distbench.results.store import as_json

MIB = 2**20
_clock = itertools.count()


@cache
def _config():
    return asdict(load_config(["model=toy", "device=cpu", "precision=fp32"]))


def make_result(name="toy", *, eager_ms=100.0, compiled_ms=80.0, memory=1000 * MIB, compression=1.25, **more):
    """`keys` are dotted config keys, and count as typed; `untyped` are those that came from a file.

    `jitter` spreads the steps around their median.
    """
    status, ranks, breaks = more.pop("status", "pass"), more.pop("ranks", 2), more.pop("breaks", 0)
    keys, jitter = more.pop("keys", {}), more.pop("jitter", 0.01)
    config = copy.deepcopy(_config())
    config["model"]["name"] = name
    for key, value in (more.pop("untyped", {}) | keys).items():
        *groups, last = key.split(".")
        section = config
        for group in groups:
            section = section.setdefault(group, {})
        section[last] = value
    result = Result(
        status=status,
        started=(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=next(_clock))).isoformat(),
        arguments=[f"model={name}", *(f"{key.removesuffix('.name')}={value}" for key, value in keys.items())],
        config=config,
        model=ModelFacts(name),
        digests=dict(more.pop("digests", {})),
        environment={
            "versions": {"distbench": "0.1.0", "python": "3.11.7", "torch": more.pop("torch", "2.13.0")},
            "world_size": ranks,
            "nodes": 1,
            "hosts": ["node1"] * ranks,
            "devices": [more.pop("device_name", "Test CPU")] * ranks,
            "threads": 1,
            "variables": more.pop("variables", {}),
        },
    )
    message = more.pop("message", "RuntimeError: it broke")
    assert not more, more
    if status not in ("pass", "unchecked", "fail_accuracy"):
        result.error = (
            None if status == "running" else Failure(1, message, "warming up", f"Traceback\n{message}")
        )
        return result

    result.model.parameters = 1_000_000
    result.accuracy = Accuracy(status, scope=None if status == "unchecked" else "full")
    result.eager = _arm(config, ranks, eager_ms, memory, jitter)
    if compiled_ms is not None:
        result.compiled = _arm(config, ranks, compiled_ms, memory and round(memory / compression), jitter)
        reasons = {"Tensor.item()": breaks} if breaks else {}
        result.compile = Compilation(
            config["compile"]["name"], "block", 20.0, breaks + 1, breaks, reasons, 0, 55, 0, 2
        )
        result.speedup = eager_ms / compiled_ms
        result.speedup_ci = [result.speedup * (1 - jitter), result.speedup * (1 + jitter)]
        result.compression_ratio = memory and compression
    return result


def meshed(ranks=4, tensor=1, context=1, expert=1, **more):
    """A result with its live mesh. Each axis communicates as many MiB as it has ranks."""
    asked = {"context": context, "tensor": tensor, "expert": expert}
    degrees = {axis: size for axis, size in asked.items() if size > 1}
    keys = {f"parallel.{axis}": size for axis, size in degrees.items()} | more.pop("keys", {})
    result = make_result(ranks=ranks, keys=keys, **more)
    axes = {"dp_shard": ranks // (tensor * context)} | degrees
    sizes = {axis: size * MIB for axis, size in axes.items()}
    result.sharding = Sharding("fsdp", ranks, 3, 1000, None, {}, axes, sizes, tensor > 1, tensor > 1)
    return result


def _arm(config, ranks, step_ms, memory, jitter):
    samples = [step_ms * (1 + jitter * place / 5) for place in (-5, 4, -3, 2, -1, 1, -2, 3, -4, 5)]
    sequences = config["batch_size"] * ranks // (config["parallel"]["tensor"] * config["parallel"]["context"])
    shares = {"parameters": 0.125, "gradients": 0.125, "optimizer": 0.25, "other": 0.5}
    return Arm(
        step_ms=median(samples),
        samples_ms=samples,
        losses=[1.0] * len(samples),
        tokens_per_step=sequences * config["seq_len"],
        tokens_per_s=1000 * sequences * config["seq_len"] / step_ms,
        sequences_per_s=1000 * sequences / step_ms,
        peak_memory_bytes=memory,
        memory_breakdown=memory and {part: round(share * memory) for part, share in shares.items()},
        ranks=[RankFigures(rank, step_ms, samples, memory) for rank in range(ranks)],
    )


def save(folder: Path, *results: Result) -> Path:
    """Stores each result in a folder of its own below `folder`."""
    for index, result in enumerate(results):
        run = folder / f"{index:05}"
        run.mkdir(parents=True)
        (run / "result.json").write_text(json.dumps(as_json(result), indent=1))
    return folder


def made_sweep(count, seed=0, **more):
    """A sweep of 40 points a model, with a failure now and then."""
    chance = random.Random(seed)
    names = itertools.chain(["llama", "t5", "bert", "gpt2", "whisper"], (f"m{i}" for i in itertools.count()))
    strategies = {"fsdp": 1.1, "hsdp": 1.05, "fsdp1": 1.2, "ddp": 1.0, "none": 0.95}
    points = (
        (place, name, *point)
        for place, name in enumerate(names)
        for point in itertools.product(strategies, ("none", "full"), (1, 2, 4, 8))
    )
    for index, (place, name, strategy, checkpointing, ranks) in enumerate(itertools.islice(points, count)):
        recomputed, scale = checkpointing == "full", 2 ** (place % 5)
        step_ms = 50 * scale * strategies[strategy] * (1.3 if recomputed else 1) * ranks**0.15
        step_ms *= chance.lognormvariate(0, 0.02)
        state = 4000 / (ranks if "sdp" in strategy else 1)
        yield make_result(
            name,
            keys={"parallel.name": strategy, "checkpointing": checkpointing},
            ranks=ranks,
            eager_ms=step_ms,
            compiled_ms=step_ms / (0.9 + index % 7 / 10),
            memory=round(scale * (state + (500 if recomputed else 2000)) * MIB),
            breaks=place % 3,
            jitter=0.04,
            status={17: "OOM", 31: "fail_accuracy", 44: "unchecked"}.get(index % 53, "pass"),
            **more,
        )
