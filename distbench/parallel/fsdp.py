"""parallel=fsdp: torch's `fully_shard`, applied to one unit at a time as it is filled."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from distbench.errors import BadInput
from distbench.parallel import lockstep
from distbench.parallel.mesh import REPLICATE, SHARD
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
        for path in (*model.units, ""):
            model.fill(path, self.mesh.coordinate(SHARD), self.mesh.size(SHARD))
            fsdp.fully_shard(
                model.module.get_submodule(path),
                mesh=self.mesh.device_mesh(),
                # None is FSDP's default: all but the root, whose parameters backward needs at once.
                reshard_after_forward=None if self.settings.reshard_after_forward else False,
                mp_policy=mixed,
                offload_policy=offload,
            )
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
        mesh = next((p.device_mesh for p in model.parameters() if isinstance(p, DTensor)), None)
        if mesh is None:  # a model without parameters
            return "fsdp" if self.units(model) else "none", None
        return "hsdp" if REPLICATE in (mesh.mesh_dim_names or ()) else "fsdp", list(mesh.shape)


STRATEGY = FSDP2
