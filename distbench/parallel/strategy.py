"""What every strategy answers to. The defaults suit a whole replica on each rank."""

import importlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distbench.config.schema import ParallelConfig
from distbench.parallel.mesh import REPLICATE, SHARD, Mesh
from distbench.results.record import Sharding
from distbench.runtime.ranks import Ranks


@dataclass(frozen=True)
class Unfilled:
    """A model whose parameters have no values yet."""

    module: nn.Module
    units: list[str]  # paths, children before parents, without the root
    # fill(path) gives values to the parameters below a path. fill(path, shard, shards) may keep to the rows
    # of one shard.
    fill: Callable[..., None]
    dtype: torch.dtype  # of the weights that forward sees
    has_unused_parameters: Callable[[], bool]  # takes a few passes, once the module is filled


class Strategy:
    """Its methods take the model that `apply` returned. Paths and names are those of the unwrapped model."""

    grad_scaler: type[torch.amp.GradScaler] = torch.amp.GradScaler

    def __init__(self, settings: ParallelConfig, ranks: Ranks) -> None:
        self.settings, self.ranks, self.shards = settings, ranks, settings.traits.shards
        self.mesh = Mesh(self.axes(), ranks)

    def axes(self) -> dict[str, int]:
        return {SHARD if self.shards else REPLICATE: self.ranks.world_size}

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
        """Where this rank's shard begins in each flattened parameter, and so in its whole gradient."""
        self.reshard(model)
        parameters, place = self.parameters(model), self.mesh.coordinate(SHARD)
        sizes = torch.zeros(self.mesh.size(SHARD), len(parameters), dtype=torch.long)
        if len(sizes) > 1:
            sizes[place] = torch.tensor([local(parameter).numel() for parameter in parameters.values()])
            sizes = sizes.to(self.ranks.device)
            dist.all_reduce(sizes, group=self.mesh.group(SHARD))
        return dict(zip(parameters, sizes[:place].sum(0).tolist(), strict=True))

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
        return Sharding(name, self.ranks.world_size, len(classes), held, shape, dict(Counter(classes)))


def make_strategy(settings: ParallelConfig, ranks: Ranks) -> Strategy:
    """Finds the class by the name under which config/strategies.py registers it."""
    return importlib.import_module(f"distbench.parallel.{settings.name}").STRATEGY(settings, ranks)


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)
