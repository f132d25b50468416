"""What a launch's medians and status do not show: steps that stall or are too small, a diverging loss."""

import math
from collections.abc import Mapping
from statistics import fmean, median
from typing import Any

from distbench.results.record import Arm, Result

_STALL = 3  # times the median step
_LEAST_STALLS = 2  # any busy machine has one
_LOADED_MFU = 0.1
_LOADED_MS = 50  # where MFU is unknown
_ROOM = 0.4  # of the memory, so that twice the batch would fit
TOO_SMALL = "too small to measure the GPU; batch_size=auto loads it"


def stalled_steps(arm: Arm) -> str | None:
    """Says so if several steps, and at least one in ten, took far longer than the median."""
    if not arm.samples_ms:
        return None
    typical, count = median(arm.samples_ms), len(arm.samples_ms)
    slow = [ms for ms in arm.samples_ms if ms > _STALL * typical]
    if len(slow) < max(_LEAST_STALLS, count / 10):
        return None
    return f"{len(slow)} of {count} steps took {fmean(slow) / typical:.1f} times the median"


def timed_losses(arm: Arm | None) -> list[float]:
    """Empty if the steps give no loss. One that is not finite is stored as null, and is infinite here."""
    if arm is None or all(loss is None for loss in arm.losses):
        return []
    return [loss if loss is not None and math.isfinite(loss) else math.inf for loss in arm.losses]


def last_third(losses: list[float]) -> list[float]:
    return losses[-max(len(losses) // 3, 1) :]


def diverging_loss(result: Result) -> str | None:
    """Says so if training more than doubled the loss: on the first batch, or over an arm's timed steps."""
    if result.config.get("task") != "train":
        return None
    first, last = result.quality.first_loss, result.quality.last_loss
    # A few short answers may well have three times the loss of others, so only the first batch can tell.
    uneven = result.data is not None and result.data.examples is not None and None not in (first, last)
    for name, arm in result.arms().items():
        losses = timed_losses(arm)
        if len(losses) > 1:
            # Each step has another batch, so the end is held against the largest of the early losses.
            early, late = max(map(abs, last_third(losses[::-1]))), fmean(last_third(losses))
            if (late > 2 * max(early, abs(first or 0)) and not uneven) or math.inf in losses:
                return f"the loss of the {name} steps rose from {losses[0]:.3g} to {max(losses):.3g}"
    if first is not None and last is not None and not last <= 2 * abs(first):
        return f"training raised the loss on the first batch from {first:.3g} to {last:.3g}"
    return None


def is_emulated(config: Mapping[str, Any]) -> bool:
    """Whether the run's speed says nothing of its settings."""
    return (config.get("precision"), config.get("device")) == ("fp8", "cpu")


def is_light(step_ms: float, mfu: float | None) -> bool:
    return mfu < _LOADED_MFU if mfu else step_ms < _LOADED_MS


def too_small_a_step(step_ms: float | None, mfu: float | None, memory_share: float) -> list[str]:
    """A note if a GPU mostly waits for its host in such a step, and has room for a larger one."""
    if not step_ms or memory_share > _ROOM or not is_light(step_ms, mfu):
        return []
    return [f"a step of {step_ms:,.1f} ms in {memory_share:.0%} of the memory is {TOO_SMALL}"]
