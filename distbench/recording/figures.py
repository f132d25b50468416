"""From the ranks' reports to the figures of a result."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from distbench.config.keys import set_keys
from distbench.measure.peak import peak_of
from distbench.recording.exchange import Report
from distbench.recording.flops import Prices
from distbench.recording.label import Label
from distbench.recording.tape import COLUMNS
from distbench.results.meshes import ranks_a_batch
from distbench.results.record import Arm, DataFacts, Peak, RankFigures, Recording, Result
from distbench.results.recorded import RECORDED
from distbench.runtime.environment import with_places

Steps = dict[str, np.ndarray]  # each column as (ranks, steps)


def add_figures(result: Result, label: Label, prices: Prices | None, reports: dict[int, Report]) -> None:
    """`reports` has rank 0's, and those of the others that have arrived."""
    world_size = label.sharding.world_size
    result.notes += [
        f"the recorder of rank {rank} {each.fault}" for rank, each in reports.items() if each.fault
    ][:3]
    _add_label(result, label, reports)
    timed = {rank: report for rank, report in reports.items() if report.total("index")}
    result.recording = Recording(ranks=len(timed))
    if not timed:
        return
    is_whole = len(timed) == world_size and len({report.structure for report in timed.values()}) == 1
    if len(timed) < world_size:
        result.notes.append(
            f"only {len(timed)} of {world_size} ranks have reported steps, so tokens and MFU are unknown"
        )
    elif not is_whole:
        result.notes.append(
            "the ranks hold different models, as in a pipeline, so tokens and MFU are unknown"
        )
    sharing = ranks_a_batch(label.settings) if is_whole else math.nan
    result.recording = _recording(timed, sharing)
    given = result.config["peak_tflops"]
    rates = [report.peak_rate for report in timed.values()]
    if is_whole:
        result.peak = Peak(world_size * given * 1e12, "given") if given else peak_of(rates, label.device)
    steps = _common_steps(timed)
    if steps["ms"].size:
        arm = _arm(result, steps, timed, prices, sharing)
        result.eager, result.compiled = (None, arm) if label.compile else (arm, None)


def _add_label(result: Result, label: Label, reports: dict[int, Report]) -> None:
    config, world_size = result.config, label.sharding.world_size
    micro_batches, rows, length = np.max([report.shape for report in reports.values()], axis=0).tolist()
    shape = {"grad_accum": micro_batches or 1, "batch_size": rows or None, "seq_len": length or None}
    set_keys(config, label.settings | shape)
    result.model = replace(label.facts, token_unit="input token that is not padding" if length else None)
    held = max(report.local_parameters for report in reports.values())
    result.sharding = replace(label.sharding, local_parameters=held)
    result.compile, result.attention, result.levers = label.compile, label.attention, label.levers
    own = reports[0].place
    if own and "versions" in result.environment:
        places = [reports[rank].place if rank in reports else None for rank in range(world_size)]
        nodes = len({place[0] for place in places if place})
        result.environment = with_places(
            result.environment, [each or ["unknown", *own[1:]] for each in places], nodes
        )


def _recording(reports: dict[int, Report], sharing: float) -> Recording:
    totals = np.array([report.totals for report in reports.values()])
    steps, ms, wait_ms, tokens = (
        totals[:, COLUMNS.index(name)] for name in ("index", "ms", "wait_ms", "tokens")
    )
    longest = int(np.argmax(wait_ms / steps))
    # Reports are from different moments, so each rank's tokens are set against its own time.
    rate = float(np.sum(1000 * tokens / (ms + wait_ms))) / sharing
    return Recording(
        steps=int(steps.max()),
        ranks=len(reports),
        data_wait_ms=float(wait_ms[longest] / steps[longest]),
        data_wait_share=float(wait_ms[longest] / (ms + wait_ms)[longest]),
        overall_tokens_per_s=_known(rate),
    )


def _common_steps(reports: dict[int, Report]) -> Steps:
    common = reduce(np.intersect1d, (report.samples[:, 0] for report in reports.values()))
    kept = np.stack([report.samples[np.isin(report.samples[:, 0], common)] for report in reports.values()])
    return {name: kept[:, :, column] for column, name in enumerate(COLUMNS)}


def _known(value: float) -> float | None:
    return float(value) if value > 0 and math.isfinite(value) else None


def _arm(
    result: Result, steps: Steps, reports: dict[int, Report], prices: Prices | None, sharing: float
) -> Arm:
    ms = steps["ms"].max(0)
    rows, positions, tokens = (steps[name].sum(0) / sharing for name in ("rows", "positions", "tokens"))
    flops = _flops(steps, prices, result).sum(0) / sharing
    # As in a run, a step costs what its shape does, and the rate is that of the median step.
    size = positions if positions.all() else rows

    def a_second(amounts: np.ndarray) -> float | None:
        return _known(1000 / np.median(ms / size) * amounts.sum() / size.sum()) if size.all() else None

    def a_step(amounts: np.ndarray) -> int | float | None:
        mean = _known(amounts.mean())
        return round(mean) if mean and (amounts == amounts[0]).all() else mean

    flops_per_s = a_second(flops)
    if _known(tokens.sum()):
        result.data = DataFacts(RECORDED, RECORDED, padding_share=float(1 - tokens.sum() / positions.sum()))
    ranks = [
        RankFigures(rank, float(np.median(own)), [], report.peak_memory_bytes, report.reserved_memory_bytes)
        for (rank, report), own in zip(reports.items(), steps["ms"], strict=True)
    ]
    peaks, reserved = (
        [getattr(each, key) for each in ranks] for key in ("peak_memory_bytes", "reserved_memory_bytes")
    )
    return Arm(
        step_ms=float(np.median(ms)),
        samples_ms=ms.tolist(),
        tokens_per_step=a_step(tokens),
        tokens_per_s=a_second(tokens),
        sequences_per_s=a_second(rows),
        flops_per_step=a_step(flops),
        mfu=flops_per_s / result.peak.flops_per_s if flops_per_s and result.peak else None,
        peak_memory_bytes=max(peaks) if all(peaks) else None,
        reserved_memory_bytes=max(reserved) if all(reserved) else None,
        ranks=ranks,
    )


def _flops(steps: Steps, prices: Prices | None, result: Result) -> np.ndarray:
    rows, unknown = steps["rows"], np.full_like(steps["ms"], math.nan)
    if prices is None or np.isnan(rows).any():
        return unknown
    is_padded = (steps["tokens"] != steps["positions"]).any()
    lengths = steps["positions"] / rows.clip(min=1)
    is_uneven = prices.others and (lengths != lengths[0, 0]).any()
    if not np.allclose(steps["others"], prices.others * rows) or (
        prices.is_mixed and (is_padded or is_uneven)
    ):
        result.notes.append(
            "FLOPs and MFU are unknown, since the model has other inputs than its tokens, and the steps vary"
        )
        return unknown
    return prices.row * rows + prices.token * steps["tokens"] + prices.pair * steps["pairs"]
