"""The unsharded eager model: in fp64 as the reference, and at the run's precision as the baseline.

Nothing here communicates but `mean_over_ranks`, so all else may fail on some ranks alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distbench.accuracy.float64 import TooLarge, in_float64, widened
from distbench.accuracy.observe import sketch_outputs, sketch_state
from distbench.accuracy.one_by_one import take_one_by_one, take_whole_rows
from distbench.accuracy.shards import add_over_ranks
from distbench.accuracy.sketch import as_real, sketch, sketch_part
from distbench.accuracy.tolerance import Sketches, deviations, kind_of
from distbench.data.batches import Batch
from distbench.data.labels import CrossEntropies
from distbench.models.blueprint import loss_of
from distbench.models.weights import filler, seed_everything
from distbench.parallel.mesh import SHARDS, Mesh
from distbench.parallel.state import State
from distbench.runtime.nested import map_tensors
from distbench.runtime.precision import cast
from distbench.transforms.attention import use_plain_attention
from distbench.transforms.transform import Role
from distbench.workload.assemble import build_plain, count_by_training, make_skeleton
from distbench.workload.tasks import make_task
from distbench.workload.tasks.task import Leader, Observer
from distbench.workload.workload import Workload

_RANDOM_SETTINGS = ("drop", "jitter")
_FLOAT8_TOKENS = 16  # its products take only multiples of that
_ROOM_FOR_HOLES = 4
# Bytes a parameter in training.
_MOVED_BYTES = 4  # the whole weights after a step
_REFERENCE_BYTES = _MOVED_BYTES + 2 * 8  # its weights and gradients
_FROZEN_BYTES = _MOVED_BYTES + 8  # of a frozen one, in the reference
_ARM_BYTES = 7 * 4  # weights, their copy, gradients, two moments, a temporary, and DDP's buckets


@dataclass(frozen=True)
class Trial:
    """What the reference is run on: the workload itself, or a smaller twin of it."""

    workload: Workload
    depth: int | None
    memory: int  # that it may use on each rank
    in_eval_mode: bool = False
    weights: dict[str, Tensor] | None = None  # in place of the initial ones
    state: dict[str, Any] = field(default_factory=dict)
    step: int = 0  # whose batches it takes
    whole_rows: bool = False  # the plain models do not take a row's examples one by one
    keeps_memory: bool = False  # that is freed, which saves page faults and takes room for the holes
    initial: dict[str, Tensor] = field(default_factory=dict)  # drawn once for all plain models

    @property
    def room(self) -> int:
        """For the reference's tensors."""
        return self.memory // _ROOM_FOR_HOLES if self.keeps_memory else self.memory

    def value_of(self) -> Callable[[str], Tensor] | None:
        """Where the plain models get their weights, unless it is from their own constructor."""
        if self.weights:
            return self.weights.__getitem__
        return (lambda name: self.initial[name].clone()) if self.initial else None

    def batches(self) -> list[Batch]:
        return self.workload.step_batches(self.step)


@dataclass(frozen=True)
class Reference:
    sketches: Sketches
    tokens: list[float]  # that the loss of each micro-batch averages over
    leader: Leader


def switch_off_dropout(model: nn.Module) -> bool:
    """No two precisions or compilers draw the same masks. Returns whether any dropout was on."""
    changed = False
    for part in model.modules():
        is_dropout = "dropout" in type(part).__name__.lower()
        for settings in (vars(part), getattr(getattr(part, "config", None), "__dict__", {})):
            for key, value in settings.items():
                random = (is_dropout and key == "p") or any(word in key for word in _RANDOM_SETTINGS)
                if random and isinstance(value, float) and value:
                    settings[key], changed = 0.0, True
    return changed


def steady(model: nn.Module, trial: Trial) -> bool:
    if trial.in_eval_mode:
        model.eval()
    return switch_off_dropout(model)


def fits(trial: Trial) -> bool:
    """Whether the parameters of the trial's largest stage fit. Activations are counted as they come."""
    workload = trial.workload
    shards = workload.strategy.mesh.size(SHARDS)
    each = max(_REFERENCE_BYTES, _MOVED_BYTES + _ARM_BYTES / shards) if workload.config.trains else 8
    trained, frozen = count_by_training(workload, trial.depth)
    return each * trained + min(each, _FROZEN_BYTES) * frozen <= trial.memory


def with_initial_weights(trial: Trial) -> Trial:
    """A trial that keeps memory has room for one more copy of them, which saves building it three times."""
    if not fits(replace(trial, memory=trial.room)):
        raise TooLarge
    skeleton = make_skeleton(trial.workload, trial.depth, to_check=True)[0]
    filler(skeleton, trial.workload.device, lambda value: value)("")
    named = skeleton.module.named_parameters(remove_duplicate=False)
    return replace(trial, initial={name: parameter.detach() for name, parameter in named})


def run_reference(trial: Trial) -> Reference:
    """Runs this rank's rows. The loss and the gradients are sums over their tokens."""
    workload, trains = trial.workload, trial.workload.config.trains
    device = torch.device("cpu") if workload.device.type == "mps" else workload.device  # MPS has no fp64
    if not fits(replace(trial, memory=trial.room)):
        raise TooLarge

    def exact(value: Tensor) -> Tensor:
        # Rounded first, so that the reference is exact arithmetic on the very numbers that the arms get.
        return widened(value.to(workload.precision.weights) if value.is_floating_point() else value)

    model = _build(trial, device, exact, "reference")
    for part in model.modules():
        for key, buffer in part.named_buffers(recurse=False):
            setattr(part, key, widened(buffer))
    _load_state(model, trial, device, widened)
    batches = map_tensors(trial.batches(), lambda value: widened(value.to(device)))
    # Backward needs about as much again as forward saved.
    each = {True: _REFERENCE_BYTES, False: _FROZEN_BYTES}
    held = sum(p.numel() * (each[p.requires_grad] if trains else 8) for p in model.parameters())
    most_saved = (trial.room - held) // 2
    context = partial(in_float64, workload.precision.products, most_saved)
    state, leader, tokens = State(model), Leader(), []
    if trains:
        losses = []
        for batch in batches:
            with context(), CrossEntropies() as seen:
                loss = loss_of(model(**batch))
            tokens.append(_tokens(batch, seen, workload))
            losses.append(_backward(loss, tokens[-1], 1.0))
        found = _sketch_step(model, losses, 1.0)
    else:
        observer = Observer(sketch_outputs, leader, plain=True, around=context)
        found = make_task(model, workload).checked_outputs(batches, observer)
    return Reference(found | sketch_state(state), tokens, leader)


def _tokens(batch: Batch, seen: CrossEntropies, workload: Workload) -> float:
    """How many labels the loss averaged over. The run counts them in the batch, and this in the loss."""
    if workload.batches.custom and not workload.labelling:  # no labels, or a loss that is their sum
        return 1.0
    if workload.batches.ragged and seen.calls:  # one for each example
        return sum(call.targets for call in seen.calls)
    if len(seen.calls) == 1 and seen.calls[0].reduction == "mean":
        return seen.calls[0].targets
    return float(workload.labelling.count(batch)) if workload.labelling else 1.0


def run_baseline(
    trial: Trial, shares: list[float], leader: Leader, nudge: float = 0.0, nudge_seed: int = 0
) -> Sketches:
    """Runs plain eager code. `nudge` moves each weight by that part of itself, at random."""
    workload = trial.workload
    generator = torch.Generator(workload.device).manual_seed(nudge_seed)

    def convert(value: Tensor) -> Tensor:
        value = cast(value, workload.precision.weights)
        if nudge and value.is_floating_point():
            return value * (1 + nudge * torch.empty_like(value).normal_(generator=generator))
        return value

    model = _build(trial, workload.device, convert, "baseline")
    _load_state(model, trial, workload.device, lambda value: value)
    state, batches = State(model), trial.batches()
    if workload.config.trains:
        losses = []
        for batch, share in zip(batches, shares, strict=True):
            with workload.precision.autocast(workload.device):
                loss = loss_of(model(**batch))
            losses.append(_backward(loss, share, workload.loss_scale))
        found = _sketch_step(model, losses, workload.loss_scale)
    else:
        observer = Observer(sketch_outputs, leader, plain=True)
        found = make_task(model, workload).checked_outputs(batches, observer)
    return found | sketch_state(state)


def build_baseline(trial: Trial) -> nn.Module:
    workload = trial.workload
    convert = partial(cast, dtype=workload.precision.weights)
    model = build_plain(workload, workload.device, convert, trial.depth, trial.value_of())
    return _with_own_examples(model, workload)


def find_randomness(trial: Trial) -> tuple[bool, bool]:
    """Returns (had dropout, still differs from run to run without it)."""
    workload = trial.workload
    model = build_baseline(trial)
    had_dropout = steady(model, trial)
    state, batch = State(model), trial.batches()[0]
    runs = []
    for attempt in range(2):
        state.restore()
        seed_everything(workload.config.seed, workload.dp_rank, attempt)
        with (
            torch.set_grad_enabled(workload.config.trains),
            workload.precision.autocast(workload.device),
        ):
            runs.append(sketch_outputs(model(**batch)))
    return had_dropout, differ(runs[0], runs[1], workload.precision.products)


def differ(first: Sketches, second: Sketches, dtype: torch.dtype) -> bool:
    """Whether two passes gave other outputs. Not bit for bit: atomic additions on a GPU come in any order."""
    gaps = [gap for name, gap in deviations(second, first).items() if kind_of(name) in ("loss", "output")]
    return any(gap.error > 4 * torch.finfo(dtype).eps * gap.size for gap in gaps)


def mean_over_ranks(sketches: Sketches, mesh: Mesh, divisor: float) -> Sketches:
    """Makes the gradients those of all ranks' rows, by a plain sum that shares nothing with FSDP."""
    gradients = {name: each for name, each in sketches.items() if kind_of(name) == "gradient"}
    if not gradients:
        return sketches
    count = mesh.ranks.world_size  # ranks that share a batch each have its whole gradient
    if count > 1:
        gradients = add_over_ranks(gradients, torch.device("cpu"), mesh.ranks.control)
    means = {name: each.scaled(1 / divisor / count) for name, each in gradients.items()}
    return sketches | means | {"loss": sketches["loss"].scaled(1 / divisor)}


def _build(trial: Trial, device: torch.device, convert: Callable[[Tensor], Tensor], role: Role) -> nn.Module:
    model = build_plain(trial.workload, device, convert, trial.depth, trial.value_of(), role)
    steady(model, trial)
    if role == "reference":
        use_plain_attention(model)
    if trial.whole_rows:
        take_whole_rows(model)
        return model
    return _with_own_examples(model, trial.workload, role)


def _with_own_examples(model: nn.Module, workload: Workload, role: Role = "baseline") -> nn.Module:
    config = workload.config
    if workload.batches.ragged:
        whole_rows = config.model.fixed_length or config.model.min_seq_len > 1
        multiple = _FLOAT8_TOKENS if (role, str(config.precision)) == ("baseline", "fp8") else 1
        take_one_by_one(model, config.seq_len if whole_rows else multiple)
    return model


def _load_state(model: nn.Module, trial: Trial, device: torch.device, convert: Callable[[Any], Any]) -> None:
    for name, value in trial.state.items():
        path, _, key = name.rpartition(".")
        own = value.to(device, copy=True) if isinstance(value, Tensor) else value
        setattr(model.get_submodule(path), key, convert(own))


def _backward(loss: Tensor, weight: float, loss_scale: float) -> float:
    if not weight:  # no labels, and so a mean of nothing
        return 0.0
    (loss * (weight * loss_scale)).backward()
    return loss.item() * weight


def _sketch_step(model: nn.Module, losses: list[float], loss_scale: float) -> Sketches:
    found = {"loss": sketch(torch.tensor(sum(losses), dtype=torch.float64))}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            shape = tuple(as_real(parameter).shape)
            found[f"gradient of {name}"] = sketch_part(parameter.grad, shape).scaled(1 / loss_scale)
    return found
