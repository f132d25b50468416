"""Judges the loss. The accuracy check holds a run against the same libraries, so only BASE can show this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from distbench.config.keys import Role, is_among
from distbench.gates.findings import INCONCLUSIVE, NOT_COMPARABLE, REGRESSED, UNCHANGED, Finding
from distbench.gates.work import changed_facts, changed_settings
from distbench.results.health import diverging_loss, last_third, timed_losses
from distbench.results.meshes import data_parallel_ranks, ranks_a_batch
from distbench.results.record import Result
from distbench.results.setups import ARMS, RANK_COUNTS, Read, Setup

# Shares of BASE's loss. Rounding and dropout move it far less.
_TIMED_MARGIN = 0.10
_LAST_MARGIN = 0.50  # the run trains on that batch, so it tells more of the run's untimed steps


def judge_losses(base: Setup, new: Setup, across: Sequence[str]) -> Iterator[Finding]:
    for finding in _findings(base, new):
        if finding.gates and "loss" not in across:
            yield replace(finding, note=f"{finding.note}; to accept that, add --across loss")
        else:
            yield replace(finding, gates=False)


def _findings(base: Setup, new: Setup) -> list[Finding]:
    before, after = (sorted(filter(None, map(diverging_loss, setup.good))) for setup in (base, new))
    blank = Finding("accuracy", "loss", "", "diverges" if before else "steady", "diverges")
    if before and after:
        return [replace(blank, verdict=UNCHANGED, note=f"as in BASE, {after[0]}", gates=False)]
    alike = _take_the_same_steps(base, new)
    found = list(_departures(base, new)) if alike and not before and not changed_facts(base, new) else []
    if after and not any(finding.verdict == REGRESSED for finding in found):
        found.append(replace(blank, verdict=INCONCLUSIVE, note=after[0]))
    return found


def _take_the_same_steps(base: Setup, new: Setup) -> bool:
    """With the same seed, batches and steps, the two sides' losses compare one by one."""
    harmless = Role.SAME_LOSS.keys
    # The batches follow the data-parallel ranks, and not all the ranks.
    if ranks_a_batch(base.settings) != ranks_a_batch(new.settings):
        before, after = (data_parallel_ranks(setup.settings) for setup in (base, new))
        if before is None or before != after:
            return False
        harmless += RANK_COUNTS
    return all(is_among(key, harmless) for key in changed_settings(base, new))


def _departures(base: Setup, new: Setup) -> Iterator[Finding]:
    starts = base.values(_start)
    scale = max(map(abs, starts), default=0.0)
    # Another release may draw other random weights, which have another loss and are no worse for it.
    redrawn = not new.settings.get("model.pretrained") and bool(
        _outlier(starts, new.values(_start), _TIMED_MARGIN, scale)
    )
    # min_seconds gives a faster launch more steps, so only those that all have are compared.
    counts = {len(result.eager.losses) for result in (*base.good, *new.good) if result.eager}
    figures: list[tuple[str, Read, float]] = [
        (f"{arm} loss", partial(_end, arm, min(counts, default=0)), _TIMED_MARGIN) for arm in ARMS
    ]
    if len(counts) <= 1 or base.settings.get("task") != "train":
        figures.append(("last loss", lambda result: result.quality.last_loss, _LAST_MARGIN))
    for figure, read, margin in figures:
        before, after = base.values(read), new.values(read)
        if before and not after:
            yield Finding("accuracy", figure, NOT_COMPARABLE, note="NEW's loss is missing or not finite")
        elif found := _outlier(before, after, margin, scale):
            old, now = found
            blank = Finding("accuracy", figure, NOT_COMPARABLE, f"{old:.4g}", f"{now:.4g}")
            if redrawn:
                far = abs(now - old) > min(abs(old), abs(now))
                yield replace(blank, note="the loss differs from the start", gates=far)
            elif now < old:
                yield replace(
                    blank, note="the same batches give a lower loss, so they compute something else"
                )
            else:
                yield replace(blank, verdict=REGRESSED, note="the same batches give a higher loss")


def _outlier(
    before: list[float], after: list[float], margin: float, scale: float
) -> tuple[float, float] | None:
    """The nearest of `before` and the farthest of `after`, if that lies beyond the margin."""
    if not before or not after:
        return None
    reach = margin * max(scale, *map(abs, before))
    if not all(value <= max(before) + reach for value in after):
        return max(before), max(after)
    return (min(before), min(after)) if min(after) < min(before) - reach else None


def _start(result: Result) -> float | None:
    if result.quality.first_loss is not None:
        return result.quality.first_loss
    return next(iter(timed_losses(result.eager)), None)


def _end(arm: str, steps: int, result: Result) -> float | None:
    losses = timed_losses(getattr(result, arm))[:steps]
    return fmean(last_third(losses)) if losses else None
