"""The timed graphs against eager code, on the very model that was timed, with its weights as they are now.

It needs no more memory than a step, so it holds at any size. With no exact answer to go by, the noise is
how far eager code moves when the weights are nudged.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch

from distbench.accuracy.nudge import nudged
from distbench.accuracy.observe import observe
from distbench.accuracy.reference import differ
from distbench.accuracy.tolerance import (
    NOISE_MULTIPLE,
    Deviations,
    Reading,
    Sketches,
    deviations,
    failures,
    judge,
    typical_error,
)
from distbench.data.batches import Batch
from distbench.measure.steps import Harness
from distbench.models.weights import seed_everything
from distbench.parallel.state import State
from distbench.workload.tasks.task import Leader, Task
from distbench.workload.workload import Workload

_MOST_NUDGES = 4
_MOST_DRAWS = 8  # where each pass draws other masks, so that the noise is itself noisy
_KEEP_DRAWS = ("eager", "aot_eager")  # back ends that draw random numbers as eager code does
# A kernel that adds up in another order is off to one side, which no nudge shows. A softmax over a large
# vocabulary is, and the gradients of a trained model magnify that a hundredfold.
_SUMMATION_FLOORS = {
    "gradient": 2.0**-7,
    "loss": 2.0**-14,
    **dict.fromkeys(("output", "logits", "state"), 2.0**-12),
}
_LEAST_PAIRS = 3
_LOSS_SHARE = 0.25
_WILD_SPREADS = 10


@dataclass
class Comparison:
    readings: list[Reading] = field(default_factory=list)
    noise: float | None = None  # relative, in the median; None if the arms agreed within the floor
    other_masks: bool = False  # the arms drew different random numbers
    not_finite: set[str] = field(default_factory=set)  # in the eager arm, so there is nothing to go by


def compare_arms(task: Task, harness: Harness, step: int) -> Comparison:
    """Compares them on the batches of that step, at each timed length. It leaves the model as it was."""
    workload, model, comparison = task.workload, task.model, Comparison()
    state = State(model, workload.strategy)
    for length in workload.config.lengths:
        batches = workload.step_batches(step, length)
        moves = _compare(task, harness, batches, state, comparison)
    # A fault may depend on a counter, so look once more from the next state.
    if any(harness.ranks.gather(moves)):
        _compare(task, harness, batches, State(model, workload.strategy), comparison)
    model.zero_grad()
    state.restore()
    return comparison


def _compare(
    task: Task, harness: Harness, batches: list[Batch], state: State, comparison: Comparison
) -> bool:
    """Adds to `comparison`, and returns whether a pass moves the model's state."""
    config, ranks, dtype = task.workload.config, harness.ranks, task.workload.precision.products
    leader = Leader()

    def run(arm: str, draw: int = 0) -> Sketches:
        return observe(task, harness, arm, batches, state, leader, draw)

    def fails(readings: list[Reading]) -> bool:
        return any(ranks.gather(bool(failures(readings))))

    eager, after_eager = run("eager"), _random_state(ranks.device)
    compiled, after_compiled = run("compiled"), _random_state(ranks.device)
    comparison.not_finite |= {name for name, each in eager.items() if not each.values.isfinite().all()}
    eager = {name: each for name, each in eager.items() if name not in comparison.not_finite}
    looks, noises = [deviations(compiled, eager)], [deviations(eager, eager)]
    judge_look = partial(_judge, noises=noises, dtype=dtype, training=config.trains)
    readings = judge_look(looks[0])
    if fails(readings):
        keeps_draws = config.compile.name in _KEEP_DRAWS or config.model.eager_random
        drew_apart = not (keeps_draws and after_eager == after_compiled) and _drew(task.workload, after_eager)
        # Generation draws only to choose tokens. Other draws may change nothing too, as LayerDrop's at 0.
        other_masks = not config.generates and any(ranks.gather(drew_apart))
        other_masks = other_masks and any(ranks.gather(_draws_matter(eager, run("eager", draw=1), dtype)))
        comparison.other_masks |= other_masks
        for nudge in range(1, 1 + (_MOST_DRAWS if other_masks else _MOST_NUDGES)):
            with nudged(task.model, dtype, nudge, task.workload.strategy):
                again = run("eager", nudge * other_masks)
                noises.append(deviations(again, eager))
                readings = judge_look(looks[0], other_masks)
                if unsettled := fails(readings):
                    again = {name: again[name] for name in again.keys() & eager}
                    looks.append(deviations(run("compiled", nudge * other_masks), again))
            if not unsettled:
                break
        else:
            # A ReLU or a router that tipped at these weights seldom tips at others, and a fault stays.
            later = [judge_look(look, other_masks) for look in looks[1:]]
            repeats = Counter(name for each in later for name in failures(each))
            passed = {r.tensor: r for each in (*later, readings) for r in each if r.excess <= 1}
            readings = [
                r if 2 * repeats[r.tensor] >= len(later) else passed.get(r.tensor, r) for r in readings
            ]
        comparison.noise = max(comparison.noise or 0.0, typical_error(noises[1]) or 0.0)
    comparison.readings += readings
    return any("state" in name.split()[:2] for name in looks[0])


def _judge(
    look: Deviations, by_size: bool = False, *, noises: list[Deviations], dtype: torch.dtype, training: bool
) -> list[Reading]:
    floors = dict(_SUMMATION_FLOORS)
    if training and "loss" in look and 0 < look["loss"].size < 1:
        floors["loss"] /= look["loss"].size  # a softmax's error does not shrink as the model learns its text
    return judge(look, noises, dtype, by_size, floors)


def _random_state(device: torch.device) -> list[bytes]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def _drew(workload: Workload, after: list[bytes]) -> bool:
    """Whether the pass that left this state drew any random number."""
    seed_everything(workload.config.seed, workload.dp_rank, 0)
    return after != _random_state(workload.device)


def _draws_matter(first: Sketches, second: Sketches, dtype: torch.dtype) -> bool:
    """A forward pass repeats to the last digits, but a loss in half precision has few of those."""
    return (
        differ(first, second, torch.float32)
        or (typical_error(deviations(second, first)) or 0) > torch.finfo(dtype).eps
    )


def judge_timed_losses(eager: list[float], compiled: list[float]) -> list[Reading]:
    """Holds the losses of the timed pairs against each other. Too few pairs give no reading.

    The second step of a pair has learnt from the first, so the two differ in a right model too, but to
    the other side once the order flips.
    """
    if len(eager) < _LEAST_PAIRS:
        return []
    gaps = [second - first for first, second in zip(eager, compiled, strict=True)]
    spread, size = max(eager) - min(eager), median(map(abs, eager))
    one_sided = max(0.0, min(gaps), -max(gaps))
    # Not a last step that no eager one follows: training may have begun to diverge in it.
    wildest = max(map(abs, gaps[: len(gaps) // 2 * 2]))
    return [
        Reading("timed losses", "error", one_sided, NOISE_MULTIPLE * spread + _LOSS_SHARE * size),
        Reading("timed losses", "error", wildest, _WILD_SPREADS * spread + size),
    ]
