"""Fills and shards a model one unit at a time, and reads back how it is really sharded."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from distbench.config.schema import Config, ParallelConfig
from distbench.errors import BadInput
from distbench.results.record import Sharding
from distbench.runtime.precision import Precision
from distbench.runtime.ranks import Ranks

Fill = Callable[[str], None]
CAN_REDUCE_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")

# Nearly every model returns views, and each rank would say so at every phase. view_writes.py looks
# for the in-place write that it warns of.
warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")


def mesh_shape(config: Config, world_size: int, local_size: int, device: torch.device) -> tuple[int, ...]:
    """(shards,) or (replicas, shards). Refuses a strategy that these ranks cannot carry."""
    parallel = config.parallel
    if parallel.cpu_offload and device.type == "cpu":
        raise BadInput("parallel.cpu_offload needs a GPU: on device=cpu everything is in host memory already")
    if parallel.name == "none" and world_size > 1 and config.task == "train":
        raise BadInput(f"parallel=none would train {world_size} unrelated models; use parallel=ddp")
    if parallel.find_unused_parameters and parallel.name != "ddp" and not CAN_REDUCE_UNUSED:
        raise BadInput("with FSDP, parallel.find_unused_parameters needs torch 2.13; or use parallel=ddp")
    if parallel.name != "hsdp":
        return (world_size,)
    nodes = world_size // local_size
    replicas = parallel.replicate or max(nodes, 2)
    if world_size % replicas:
        raise BadInput(
            f"parallel=hsdp cannot split {world_size} rank(s) into {replicas} replicas; "
            f"set parallel.replicate to a divisor of {world_size}"
        )
    return (replicas, world_size // replicas)


@cache
def device_mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """Cached, since each mesh makes process groups that hold device memory."""
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def apply_fsdp(
    module: nn.Module,
    units: list[str],
    fill: Fill,
    settings: ParallelConfig,
    precision: Precision,
    ranks: Ranks,
    shape: tuple[int, ...],
) -> None:
    # Inputs are not cast at each unit: that would round the RoPE tables that a model keeps in fp32.
    mixed = fsdp.MixedPrecisionPolicy(precision.weights, torch.float32, cast_forward_inputs=False)
    offload = fsdp.CPUOffloadPolicy() if settings.cpu_offload else fsdp.OffloadPolicy()
    for path in (*units, ""):
        fill(path)
        fully_shard(
            module.get_submodule(path),
            mesh=device_mesh(ranks.device.type, shape),
            # None is FSDP's default: all but the root, whose parameters backward needs at once.
            reshard_after_forward=None if settings.reshard_after_forward else False,
            mp_policy=mixed,
            offload_policy=offload,
        )
    if settings.find_unused_parameters:
        module.set_reduce_scatter_unused_params(True)  # type: ignore[operator]


def apply_fsdp1(
    module: nn.Module,
    units: list[str],
    fill: Fill,
    settings: ParallelConfig,
    precision: Precision,
    ranks: Ranks,
) -> nn.Module:
    strategies = fsdp.ShardingStrategy
    mixed = fsdp.MixedPrecision(precision.weights, torch.float32, cast_root_forward_inputs=False)

    def wrap(part: nn.Module) -> nn.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is deprecated, and that one rank means no shards
            return FullyShardedDataParallel(
                part,
                sharding_strategy=strategies.FULL_SHARD
                if settings.reshard_after_forward
                else strategies.SHARD_GRAD_OP,
                cpu_offload=fsdp.CPUOffload(settings.cpu_offload),
                mixed_precision=None if precision.weights == torch.float32 else mixed,
                device_id=ranks.device,
                use_orig_params=True,  # torch.compile needs it
            )

    for path in units:
        fill(path)
        part = module.get_submodule(path)
        parents = [(p, name) for p in module.modules() for name, child in p._modules.items() if child is part]
        wrapped = wrap(part)
        for parent, name in parents:
            setattr(parent, name, wrapped)
    fill("")
    return wrap(module)


def apply_ddp(module: nn.Module, find_unused: bool) -> nn.Module:
    return DistributedDataParallel(module, find_unused_parameters=find_unused, gradient_as_bucket_view=True)


@contextmanager
def without_gradient_sync(model: nn.Module) -> Iterator[None]:
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():  # type: ignore[operator]
            yield


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 leaves whole parameters in place of the shards."""
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)


def plain_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters under the names that they have in the unwrapped model."""
    if isinstance(model, DistributedDataParallel):
        model = model.module
    return {name.replace("_fsdp_wrapped_module.", ""): p for name, p in model.named_parameters()}


def observe_sharding(model: nn.Module, ranks: Ranks) -> Sharding:
    reshard(model)
    mesh = next((list(p.device_mesh.shape) for p in model.parameters() if isinstance(p, DTensor)), None)
    if isinstance(model, FSDPModule):
        strategy = "hsdp" if mesh and len(mesh) == 2 else "fsdp"
        # fully_shard makes a subclass named FSDP<class>.
        classes = [
            type(m).__name__.removeprefix("FSDP") for m in model.modules() if isinstance(m, FSDPModule)
        ]
    elif isinstance(model, FullyShardedDataParallel):
        strategy, mesh = "fsdp1", [model.world_size]
        classes = [type(m.module).__name__ for m in FullyShardedDataParallel.fsdp_modules(model)]
    else:
        strategy, classes = "ddp" if isinstance(model, DistributedDataParallel) else "none", []
    held = max(ranks.gather(sum(local(parameter).numel() for parameter in model.parameters())))
    return Sharding(strategy, ranks.world_size, len(classes), held, mesh, dict(Counter(classes)))
