"""What a wandb run holds, as plain values. Keys use slashes, since wandb reads a dot as nesting."""

from typing import Any

from distbench.results.record import GOOD_STATUSES, Result

RANK_COLUMNS = ("arm", "rank", "host", "device", "step_ms", "peak_memory_bytes", "reserved_memory_bytes")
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
    "model": ("parameters",),
    "sharding": ("world_size", "units", "local_parameters"),
    "compile": ("seconds", "graphs", "graph_breaks", "recompiles"),
    "accuracy": ("status", "scope", "tensors", "stage"),
    "quality": ("first_loss", "last_loss", "token_accuracy"),
    "error": ("rank", "message"),
    "peak": ("flops_per_s", "source"),
    "eager": _ARM_FIGURES,
    "compiled": _ARM_FIGURES,
}
# Good runs log these again under good/. A dashboard cannot filter one panel and not the next, and the
# figures of a wrong or unfinished run must stay out of its means.
_CHARTED = (
    "speedup",
    "compression_ratio",
    *(f"{arm}/{key}" for arm in ("eager", "compiled") for key in ("tokens_per_s", "peak_memory_bytes")),
)


def run_config(result: Result) -> dict[str, Any]:
    environment = result.environment
    return {**result.config, "world_size": environment.get("world_size"), "environment": environment}


def summary(result: Result) -> dict[str, Any]:
    """Unknown figures are left out, so that no chart draws them as zero."""
    values = {
        key: getattr(result, key) for key in ("status", "speedup", "compression_ratio", "sharding_ratio")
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
        values |= {f"good/{key}": values[key] for key in _CHARTED}
    return {key: value for key, value in values.items() if value is not None}


def history(result: Result) -> list[dict[str, float]]:
    """One row for each timed step. Its keys differ from the summary's, which the last row would replace."""
    rows: dict[int, dict[str, float]] = {}
    for name, arm in result.arms().items():
        for series, values in (("ms", arm.samples_ms), ("loss", arm.losses)):
            for step, value in enumerate(values):
                if value is not None:
                    rows.setdefault(step, {})[f"step/{name}_{series}"] = value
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
