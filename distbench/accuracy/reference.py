"""The unsharded eager model: in fp64 as the reference, and at the run's precision as the baseline."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distbench.accuracy.tolerance import Deviation, deviation
from distbench.config import SHARDED
from distbench.models.batches import Batch
from distbench.models.blueprint import loss_of
from distbench.models.weights import seed_everything
from distbench.runtime.precision import cast, place
from distbench.runtime.ranks import Ranks
from distbench.tasks.infer import Inference, without_labels
from distbench.workload import Workload, build_plain, count_parameters

Tensors = dict[str, Tensor]
_RANDOM_SETTINGS = ("drop", "jitter")


class TooLarge(MemoryError):
    """The reference would need more than its share of memory."""


@dataclass(frozen=True)
class Trial:
    """What the check runs: the workload itself, or a smaller twin of it."""

    workload: Workload
    depth: int | None
    loss_scale: float
    in_eval_mode: bool = False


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


def output_tensors(output: Any, name: str = "output") -> Tensors:
    """The tensors in a model's output, however nested."""
    if isinstance(output, Tensor):
        return {name: output.detach()} if output.is_floating_point() and output.numel() else {}
    if not isinstance(output, Mapping | list | tuple):
        return {}
    found: Tensors = {}
    for key, value in output.items() if isinstance(output, Mapping) else enumerate(output):
        found |= output_tensors(value, "loss" if (name, key) == ("output", "loss") else f"{name} {key}")
    return found


class _StayInFloat64(TorchFunctionMode):
    """Models widen norms, softmax and the loss with .float(), which here would narrow them."""

    def __init__(self, precision: torch.dtype) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if func is Tensor.view:  # it reinterprets bits
            return func(*args, **(kwargs or {}))
        if func in (torch.rand, torch.randn, torch.rand_like, torch.randn_like):
            # One seed gives other numbers in fp64, so draw as the arms do.
            own = args[0].dtype if args and isinstance(args[0], Tensor) else torch.float32
            asked = (kwargs or {}).get("dtype") or own
            dtype = self.precision if asked == torch.float64 else asked
            return func(*args, **{**(kwargs or {}), "dtype": dtype}).double()
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})


@contextmanager
def _float64(precision: torch.dtype, most_saved_bytes: int) -> Iterator[None]:
    """Also gives up before activations pass a limit: on a CPU, the kernel would kill the process."""
    seen: set[int] = set()
    saved = 0

    def count(tensor: Tensor) -> Tensor:
        nonlocal saved
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, nn.Parameter) and base.data_ptr() not in seen:
            seen.add(base.data_ptr())
            saved += base.nbytes
        if saved > most_saved_bytes:
            raise TooLarge
        return tensor.detach()

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with (
            _StayInFloat64(precision),
            torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
        ):
            yield
    finally:
        torch.set_default_dtype(default)


def run_reference(trial: Trial, rank: int, memory: int) -> Tensors:
    """This rank's part of the reference. It does not communicate, so it may fail on some ranks alone."""
    workload = trial.workload
    device = torch.device("cpu") if workload.device.type == "mps" else workload.device  # MPS has no fp64
    parameters = count_parameters(workload, trial.depth)
    # The larger of two stages: the reference with its gradients, and those gradients beside the
    # sharded model, its optimizer and a copy of its weights.
    shards = workload.mesh_shape[-1] if workload.config.parallel.name in SHARDED else 1
    if parameters * (max(16, 8 + 20 / shards) if workload.config.task == "train" else 8) > memory:
        raise TooLarge

    def convert(value: Tensor) -> Tensor:
        # Rounded first, so that the reference is exact arithmetic on the very numbers that the arms get.
        return cast(cast(value, workload.precision.weights), torch.float64)

    model = build_plain(workload, device, convert, trial.depth).double()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # type: ignore[operator]  # grouped_mm has no fp64
    steady(model, trial)
    batches = place(workload.step_batches(0, rank), device, torch.float64)
    # Backward needs about as much again as forward saved.
    most_saved = (memory - 16 * parameters) // 2
    context = partial(_float64, workload.precision.products, most_saved)
    if workload.config.task == "generate":
        from distbench.models.decoding import encoder_paths

        # Around the model alone: the search must draw and round as it does for the arms.
        for part in map(model.get_submodule, ["", *encoder_paths(model)]):
            part.forward = _unless_generating(part.forward, context)
        return infer_outputs(model, workload, batches[0], plain=True, reference=None)
    return _run(model, batches, trial, context, loss_scale=1.0)


def _unless_generating(forward: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    @wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if "run" in kwargs else context():
            return forward(*args, **kwargs)

    return wrapped


def infer_outputs(
    model: nn.Module, workload: Workload, batch: Batch, plain: bool, reference: Tensors | None
) -> Tensors:
    """What the check compares for the tasks that do not train."""
    if workload.config.task == "infer":
        return output_tensors(Inference(model, workload).outputs(batch))
    from distbench.measure.generation import logits_by_step  # transformers takes seconds to import

    return logits_by_step(model, workload, batch, plain, reference)


def run_baseline(
    trial: Trial, ranks: Ranks, reference: Tensors, nudge: float = 0.0, nudge_seed: int = 0
) -> dict[str, Deviation]:
    """The error of plain eager code. `nudge` moves each weight by that share, at random."""
    workload = trial.workload
    generator = torch.Generator(workload.device).manual_seed(nudge_seed)

    def convert(value: Tensor) -> Tensor:
        value = cast(value, workload.precision.weights)
        if nudge and value.is_floating_point():
            return value * (1 + nudge * torch.empty_like(value).normal_(generator=generator))
        return value

    model = build_plain(workload, workload.device, convert, trial.depth)
    steady(model, trial)
    batches = workload.step_batches(0, ranks.rank)
    if workload.config.task == "train":
        found = _run(
            model, batches, trial, partial(workload.precision.autocast, workload.device), trial.loss_scale
        )
    else:
        found = infer_outputs(model, workload, batches[0], plain=True, reference=reference)
    del model
    average_gradients(found, ranks)
    return {name: deviation(found[name], exact) for name, exact in reference.items()}


def build_baseline(trial: Trial) -> nn.Module:
    workload = trial.workload
    return build_plain(
        workload, workload.device, partial(cast, dtype=workload.precision.weights), trial.depth
    )


def find_randomness(trial: Trial, rank: int) -> tuple[bool, bool]:
    """(had dropout, still differs from run to run without it)."""
    workload = trial.workload
    model = build_baseline(trial)
    had_dropout = steady(model, trial)
    batch = workload.step_batches(0, rank)[0]
    runs = []
    for attempt in range(2):
        seed_everything(workload.config.seed, rank, attempt)
        with (
            torch.set_grad_enabled(workload.config.task == "train"),
            workload.precision.autocast(workload.device),
        ):
            runs.append(output_tensors(model(**batch)))
    # Not bit for bit: atomic additions on a GPU come in any order.
    limit = 4 * torch.finfo(workload.precision.products).eps
    gaps = [deviation(runs[1][name].cpu(), first.cpu()) for name, first in runs[0].items()]
    return had_dropout, any(gap.error > limit * gap.size for gap in gaps)


def _run(
    model: nn.Module, batches: list[Batch], trial: Trial, context: Callable[[], Any], loss_scale: float
) -> Tensors:
    if trial.workload.config.task != "train":
        with torch.no_grad(), context():
            return output_tensors(model(**without_labels(batches[0], trial.workload)))
    losses = []
    for batch in batches:
        with context():
            loss = loss_of(model(**batch)) / len(batches)
        (loss * loss_scale).backward()
        losses.append(loss.detach())
    found = {"loss": torch.stack(losses).sum()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            wide = torch.promote_types(gradient.dtype, torch.float32)
            found[f"gradient of {name}"] = gradient.to_dense().to(wide).div_(loss_scale).contiguous()
            parameter.grad = None
    return found


def average_gradients(tensors: Tensors, ranks: Ranks) -> None:
    """Makes them the gradients of all ranks' batches, by a plain sum that shares nothing with FSDP."""
    for name, tensor in tensors.items():
        if name.startswith("gradient") and ranks.world_size > 1:
            dist.all_reduce(tensor)
            tensor /= ranks.world_size
