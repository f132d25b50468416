"""What a wandb run holds, as plain values. Keys use slashes, since wandb reads a dot as nesting."""

from typing import Any

from distbench.results.meshes import data_parallel_ranks, describe_axes
from distbench.results.record import GOOD_STATUSES, Arm, Result, Sharding
from distbench.views.wandb_labels import EVERY_RUN, labels_of

RANK_COLUMNS = ("arm", "rank", "host", "device", "step_ms", "peak_memory_bytes", "reserved_memory_bytes")
_RATES = ("tokens_per_s", "sequences_per_s")
_ARM_FIGURES = (
    "step_ms",
    "tokens_per_step",
    "tokens_per_s",
    "sequences_per_s",
    "ttft_ms",
    "decode_tokens_per_s",
    "flops_per_step",
    "mfu",
    "peak_memory_bytes",
    "reserved_memory_bytes",
    "alloc_retries",
)
_SECTION_FIGURES = {
    "model": ("parameters", "trainable_parameters"),
    "data": ("packing", "padding_share", "labelled_share", "examples", "cut_examples", "left_out_examples"),
    "sharding": ("world_size", "units", "local_parameters"),
    "expert_load": ("routing", "busiest_expert", "busiest_rank"),
    "compile": ("seconds", "graphs", "graph_breaks", "recompiles"),
    "accuracy": ("status", "scope", "tensors", "stage"),
    "quality": ("first_loss", "last_loss", "token_accuracy"),
    "error": ("rank", "message"),
    "peak": ("flops_per_s", "source"),
    "recording": ("steps", "data_wait_ms", "data_wait_share", "overall_tokens_per_s"),
    "eager": _ARM_FIGURES,
    "compiled": _ARM_FIGURES,
}
# Good runs log these again under good/, since a wrong or unfinished run may well be a fast one.
_CHARTED = (
    "speedup",
    "compression_ratio",
    *(f"{arm}/{key}" for arm in ("eager", "compiled") for key in ("tokens_per_s", "peak_memory_bytes")),
)


def run_config(result: Result) -> dict[str, Any]:
    environment, labels = result.environment, labels_of(result)
    added = {"world_size": environment.get("world_size"), "environment": environment}
    return {**result.config, **added, "setup": labels.setup, "settings": labels.settings}


def summary(result: Result) -> dict[str, Any]:
    """Unknown figures are left out, so that no chart draws them as zero."""
    values = {
        key: getattr(result, key)
        for key in ("status", "attention", "speedup", "compression_ratio", "sharding_ratio")
    }
    if result.speedup_ci:
        values["speedup_low"], values["speedup_high"] = result.speedup_ci
    for section, keys in _SECTION_FIGURES.items():
        values |= {f"{section}/{key}": getattr(getattr(result, section), key, None) for key in keys}
    for name, arm in result.arms().items():
        values |= {f"{name}/token_latency_{key}_ms": ms for key, ms in (arm.token_latency_ms or {}).items()}
    if result.accuracy and result.accuracy.status != "unchecked":
        values["accuracy/passed"] = int(result.accuracy.status == "pass")
    if result.status in GOOD_STATUSES:
        values |= {f"good/{key}": values[key] for key in _CHARTED} | _headline(result)
    values |= {f"findings/{finding.cause}": finding.sentence for finding in result.findings}
    for name, arm in result.arms().items():
        parts_ms = arm.profile.parts_ms if arm.profile else {}
        values |= {f"{name}/traced_{part}_ms": ms for part, ms in parts_ms.items()}
    if result.sharding and result.sharding.axes:
        values |= {f"sharding/{key}": value for key, value in _mesh_figures(result.sharding).items()}
    values |= _for_panels(result, values)
    return {key: value for key, value in values.items() if value is not None}


def _mesh_figures(sharding: Sharding) -> dict[str, Any]:
    degrees = {f"parallel.{axis}": size for axis, size in sharding.axes.items()}
    return {
        "mesh": describe_axes(sharding.axes),
        "data_parallel_ranks": data_parallel_ranks(degrees | {"world_size": sharding.world_size}),
        "sequence_parallel": sharding.sequence_parallel,
        "loss_parallel": sharding.loss_parallel,
        **{f"{axis}_bytes": size for axis, size in (sharding.axis_bytes or {}).items()},
    }


def _peak_gib(arm: Arm) -> float | None:
    return arm.peak_memory_bytes and arm.peak_memory_bytes / 2**30


def _headline(result: Result) -> dict[str, Any]:
    """The figures of the faster arm, for the table of runs."""
    if not result.arms():
        return {}
    name, arm = max(
        result.arms().items(), key=lambda named: named[1].tokens_per_s or named[1].sequences_per_s or 0
    )
    figures = {key: getattr(arm, key) for key in (*_RATES, "mfu")}
    figures |= {"arm": name, "peak_memory_gib": _peak_gib(arm)}
    return {f"good/{key}": value for key, value in figures.items()}


def _for_panels(result: Result, values: dict[str, Any]) -> dict[str, Any]:
    """The figures again, under the prefixes by which panels choose their runs."""
    labels, ranks = labels_of(result), result.environment.get("world_size") or 1
    rates, memory, scaling = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    others = {key: values.get(key) for key in ("accuracy/passed", "compile/graph_breaks")}
    if result.status in GOOD_STATUSES:
        others |= {key: values[key] for key in ("speedup", "compression_ratio")}
        # A share of a measured rate is no share of a datasheet's, so the two never meet in a panel.
        mfu = "mfu_of_measured" if result.peak and result.peak.source == "measured" else "mfu"
        for name, arm in result.arms().items():
            memory[f"{name}/peak_memory_gib"] = _peak_gib(arm)
            others[f"{name}/{mfu}"] = arm.mfu
            for key in _RATES:
                rates[f"{name}/{key}"] = rate = getattr(arm, key)
                scaling[f"{name}/{key}_a_rank"] = rate and rate / ranks
    by_prefix = {
        EVERY_RUN: rates | memory | others | scaling,
        labels.workload: rates | scaling,
        labels.contest: rates | memory | others,
        labels.environment: rates | memory,
    }
    return {f"{prefix}/{key}": value for prefix, some in by_prefix.items() for key, value in some.items()}


def history(result: Result) -> list[dict[str, float]]:
    """One row for each timed step. Its keys differ from the summary's, which the last row would replace."""
    rows: dict[int, dict[str, float]] = {}
    contest = labels_of(result).contest
    for name, arm in result.arms().items():
        for series, values in (("ms", arm.samples_ms), ("loss", arm.losses), ("grad_norm", arm.grad_norms)):
            for step, value in enumerate(values):
                if value is not None:
                    rows.setdefault(step, {})[f"step/{name}_{series}"] = value
        for step, ms in enumerate(arm.samples_ms):
            rows[step][f"{contest}/step/{name}_ms"] = ms
    return list(rows.values())


def rank_rows(result: Result) -> list[list[Any]]:
    places = list(
        zip(result.environment.get("hosts", ()), result.environment.get("devices", ()), strict=True)
    )
    return [
        [name, figures.rank, *places[figures.rank], *(getattr(figures, key) for key in RANK_COLUMNS[4:])]
        for name, arm in result.arms().items()
        for figures in arm.ranks
    ]
