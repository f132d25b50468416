"""What every strategy answers to. The defaults suit a whole replica on each rank."""

import importlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distbench.config.schema import ParallelConfig
from distbench.models.cuts import cut_by, cuts_of
from distbench.parallel.mesh import CONTEXT, EXPERT, EXPERT_SHARDS, REPLICATE, SHARD, SHARDS, TENSOR, Mesh
from distbench.parallel.split import SPLITS_LOSS, live_degrees
from distbench.parallel.tensor import splits_sequence
from distbench.results.record import Sharding
from distbench.runtime.ranks import Ranks


@dataclass(frozen=True)
class Unfilled:
    """A model whose parameters have no values yet."""

    module: nn.Module
    units: list[str]  # paths, children before parents, without the root
    # fill(path) gives values to the parameters below a path. fill(path, shard_of) may keep to the rows of
    # one shard.
    fill: Callable[..., None]
    dtype: torch.dtype  # of the weights that forward sees
    has_unused_parameters: Callable[[], bool]  # takes a few passes, once the module is filled
    blocks: list[str] = field(default_factory=list)


class Strategy:
    """Its methods take the model that `apply` returned. Paths and names are those of the unwrapped model."""

    grad_scaler: type[torch.amp.GradScaler] = torch.amp.GradScaler

    def __init__(self, settings: ParallelConfig, ranks: Ranks) -> None:
        self.settings, self.ranks, self.shards = settings, ranks, settings.traits.shards
        # Degrees that do not divide the ranks are refused later, together with what the model allows.
        inner = {axis: settings.degrees[axis] for axis in (CONTEXT, TENSOR) if axis in settings.degrees}
        self.mesh = Mesh(self.axes() | inner, ranks, settings.expert)

    def axes(self) -> dict[str, int]:
        """The data-parallel ones."""
        return {SHARD if self.shards else REPLICATE: self.ranks.world_size // self.settings.ranks_a_batch}

    def check(self, trains: bool) -> None:
        """Raises BadInput if these ranks, or this release of torch, cannot carry the settings."""

    def can_hold(self, parameter: nn.Parameter) -> bool:
        """Whether a complex or integer parameter keeps its dtype."""
        return not self.shards

    def apply(self, model: Unfilled) -> nn.Module:
        """Fills the model and spreads it over the mesh. Returns the module to call."""
        model.fill("")
        return model.module

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Keeps the gradients of the body's backward passes on this rank."""
        return model.no_sync()  # type: ignore[operator]

    def reshard(self, model: nn.Module) -> None:
        """Puts the shards back in place of any parameters that were left whole."""

    def keep_buffers_apart(self, model: nn.Module) -> None:
        """Stops the ranks from taking over one another's buffers."""

    def in_lockstep(self, model: nn.Module, passes: float = math.inf) -> AbstractContextManager[None]:
        """Raises ModelFault if the ranks are about to enter different collectives, in the first `passes`."""
        return nullcontext()

    def check_step(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        """Raises ModelFault if the last step did not reduce the same gradients on all ranks."""

    def modules(self, model: nn.Module) -> dict[str, nn.Module]:
        return dict(model.named_modules())

    def parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        return dict(model.named_parameters())

    def units(self, model: nn.Module) -> dict[str, nn.Module]:
        """The modules that gather their parameters when they are called."""
        return {}

    def bucket_bytes(self, model: nn.Module) -> int:
        """The bytes of the buckets that hold the gradients, if those live outside Python."""
        return 0

    def offsets(self, model: nn.Module) -> dict[str, int]:
        """Where this rank's shard begins in each flattened parameter, or in its part if that is cut."""
        self.reshard(model)
        parameters, lines, found = self.parameters(model), self.shard_lines(model), dict[str, int]()
        for line in dict.fromkeys(lines.values()):
            names, place = [name for name in parameters if lines[name] == line], self.mesh.coordinate(line)
            sizes = torch.zeros(self.mesh.size(line), len(names), dtype=torch.long)
            if len(sizes) > 1:
                sizes[place] = torch.tensor([local(parameters[name]).numel() for name in names])
                sizes = sizes.to(self.ranks.device)
                dist.all_reduce(sizes, group=self.mesh.group(line))
            found |= zip(names, sizes[:place].sum(0).tolist(), strict=True)
        return found

    def shard_lines(self, model: nn.Module) -> dict[str, str]:
        """For each parameter, the line of the mesh over which it is sharded."""
        stacks = cut_by(EXPERT, cuts_of(model))
        return {name: EXPERT_SHARDS if name in stacks else SHARDS for name in self.parameters(model)}

    def label(self, model: nn.Module) -> tuple[str, list[int] | None]:
        """The strategy's name and the shape of its mesh, read from the live model and not from settings."""
        return "none", None

    def describe(self, model: nn.Module) -> Sharding:
        """Says how the model is really sharded."""
        self.reshard(model)
        (name, shape), modules = self.label(model), self.modules(model)
        # fully_shard makes a subclass named FSDP<class>.
        classes = [type(modules[path]).__name__.removeprefix("FSDP") for path in self.units(model)]
        held = max(self.ranks.gather(sum(local(parameter).numel() for parameter in model.parameters())))
        axes = self._live_axes(model, shape)
        shape = shape and [size for axis, size in axes.items() if axis != EXPERT]
        return Sharding(
            *(name, self.ranks.world_size, len(classes), held, shape, dict(Counter(classes)), axes),
            sequence_parallel=any(map(splits_sequence, modules.values())),
            loss_parallel=vars(model).get(SPLITS_LOSS, False),
        )

    def _live_axes(self, model: nn.Module, shape: list[int] | None) -> dict[str, int]:
        degrees = live_degrees(model)
        if shape is None:
            return {REPLICATE: self.ranks.world_size // degrees.get(TENSOR, 1)} | degrees
        replicas = {REPLICATE: shape[0]} if len(shape) > 1 else {}
        return replicas | {SHARD: shape[-1] // degrees.get(CONTEXT, 1)} | degrees


def make_strategy(settings: ParallelConfig, ranks: Ranks) -> Strategy:
    """Finds the class by the name under which config/strategies.py registers it."""
    return importlib.import_module(f"distbench.parallel.{settings.name}").STRATEGY(settings, ranks)


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)
