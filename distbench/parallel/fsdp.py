"""parallel=fsdp: torch's `fully_shard`, applied to one unit at a time as it is filled."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from distbench.errors import BadInput
from distbench.models.cuts import read_through
from distbench.models.linears import is_stack
from distbench.models.weights import names_of_parameters, shards_as_matrix
from distbench.parallel import expert, lockstep
from distbench.parallel.mesh import EXPERT_SHARDS, REPLICATE, SHARDS
from distbench.parallel.strategy import Strategy, Unfilled

# Nearly every model returns views, and each rank would say so at every phase. view_writes.py looks
# for the in-place write that it warns of.
warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")


class FSDP2(Strategy):
    def check(self, trains: bool) -> None:
        if self.settings.find_unused_parameters and not lockstep.CAN_REDUCE_UNUSED:
            raise BadInput("with FSDP, parallel.find_unused_parameters needs torch 2.13; or use parallel=ddp")

    def can_hold(self, parameter: nn.Parameter) -> bool:
        return not parameter.requires_grad and TorchVersion(torch.__version__) >= "2.13.0.dev"

    def apply(self, model: Unfilled) -> nn.Module:
        # Inputs are not cast at each unit: that would round the RoPE tables that a model keeps in fp32.
        mixed = fsdp.MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        offload = fsdp.CPUOffloadPolicy() if self.settings.cpu_offload else fsdp.OffloadPolicy()
        module, mesh, lines = model.module, self.mesh, self.shard_lines(model.module)
        meshes = {line: mesh.device_mesh(line) for line in dict.fromkeys([SHARDS, *lines.values()])}
        places = {line: (mesh.coordinate(line), mesh.size(line)) for line in meshes}
        stacks = [names for p, names in names_of_parameters(module).items() if is_stack(names[0], p.shape)]
        apart = expert.add_units(module, model.blocks)
        inside = tuple(f"{name.rpartition('.')[0]}." for name in lines if lines[name] == EXPERT_SHARDS)
        waiting, sharded_apart = dict(apart), set[nn.Parameter]()

        def shard(unit: nn.Module, line: str, ignored: set[nn.Parameter]) -> None:
            fsdp.fully_shard(
                unit,
                mesh=meshes[line],
                # None is FSDP's default: all but the root, whose parameters backward needs at once.
                reshard_after_forward=None if self.settings.reshard_after_forward else False,
                mp_policy=mixed,
                offload_policy=offload,
                ignored_params=ignored or None,
            )

        def fill(path: str) -> None:
            model.fill(path, lambda name: places[lines[name]])
            for names in [names for names in stacks if any(_is_below(name, path) for name in names)]:
                stacks.remove(names)
                _spread_stack(module, names, mesh.size(lines[names[0]]))

        for path in (path for path in (*model.units, "") if not f"{path}.".startswith(inside)):
            fill(path)
            for block in [block for block in waiting if _is_below(block, path) or _is_below(path, block)]:
                fill(block)
                unit = waiting.pop(block)
                shard(unit, EXPERT_SHARDS, set(unit.parameters()) - unit.stacks())
                sharded_apart |= unit.stacks()
            shard(module.get_submodule(path), SHARDS, sharded_apart)
        _prefetch_ahead(module, model.blocks, apart)
        if self.settings.find_unused_parameters:
            model.module.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        return model.module

    @contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    def reshard(self, model: nn.Module) -> None:
        for unit in self.units(model).values():  # a forward pass with no backward leaves them whole
            unit.reshard()

    def in_lockstep(self, model: nn.Module, passes: float = math.inf) -> AbstractContextManager[None]:
        return lockstep.in_lockstep(model, self.ranks, passes)

    def check_step(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer:
            lockstep.check_updates(model, optimizer, self.ranks)

    def units(self, model: nn.Module) -> dict[str, Any]:
        return {path: part for path, part in model.named_modules() if isinstance(part, fsdp.FSDPModule)}

    def label(self, model: nn.Module) -> tuple[str, list[int] | None]:
        meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
        mesh = next((mesh for mesh in meshes if SHARDS in (mesh.mesh_dim_names or ())), None)
        if mesh is None:  # a model without parameters
            return "fsdp" if self.units(model) else "none", None
        return "hsdp" if REPLICATE in (mesh.mesh_dim_names or ()) else "fsdp", list(mesh.shape)


def _is_below(name: str, path: str) -> bool:
    return not path or f"{name}.".startswith(f"{path}.")


def _spread_stack(module: nn.Module, names: list[str], shards: int) -> None:
    """Stores experts that the shards do not divide as one tall matrix. Their module still sees the stack."""
    stack, paths = module.get_parameter(names[0]), (name.rpartition(".") for name in names)
    places = {(module.get_submodule(path), attribute) for path, _, attribute in paths}
    scripted = any(isinstance(owner, torch.jit.ScriptModule) for owner, _ in places)
    if scripted or not shards_as_matrix(names[0], stack.shape, shards):
        return
    matrix = nn.Parameter(stack.detach().flatten(0, 1), stack.requires_grad)
    for owner, attribute in places:
        setattr(owner, attribute, matrix)
        read_through(owner, attribute, torch.reshape, tuple(stack.shape))


def _prefetch_ahead(module: nn.Module, blocks: list[str], apart: Mapping[str, Any]) -> None:
    """Dispatching tokens waits for the device, so the host no longer runs ahead to gather the next block."""
    for path, following in pairwise(blocks):
        if path in apart:
            units = module.get_submodule(following), apart.get(following)
            apart[path].set_modules_to_forward_prefetch([u for u in units if isinstance(u, fsdp.FSDPModule)])


STRATEGY = FSDP2
