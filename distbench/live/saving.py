"""Keeps the state dict of a sharded model that of its stock class, and tells trainers that it is sharded."""

import hashlib
import os
from datetime import timedelta
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from distbench.errors import BadInput
from distbench.live.handle import Handle
from distbench.models.cuts import Cut, cuts_of, part_shape, take
from distbench.parallel.expert import UNIT
from distbench.parallel.fsdp import FSDP2
from distbench.parallel.mesh import Mesh
from distbench.runtime.ranks import Ranks

_ARRIVAL_S = 120  # within which all ranks must have come to save


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def keep_stock_state(model: nn.Module, handle: Handle) -> None:
    """A weight that is cut, or experts that lie as one matrix, show as shards of the stock weight.

    A checkpoint would otherwise take different parts for copies of one another, and keep only one.
    """
    strategy, cuts = handle.workload.strategy, cuts_of(model)
    stock = {name: weight.shape for name, weight in handle.stock.named_parameters(remove_duplicate=False)}
    live = dict(model.named_parameters(remove_duplicate=False))
    changed = [name for name in stock if name in cuts or (stock[name] and stock[name] != live[name].shape)]
    named = {live[name]: name for name in stock}
    doubles = {name: named[weight] for name, weight in live.items() if f".{UNIT}." in name}
    device = strategy.ranks.device
    world = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]

    def on_saving(_model: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name in doubles:
            del state[prefix + name]
        for name in changed:
            part = (
                state[prefix + name]
                .to(device)
                .full_tensor()
                .view(part_shape(stock[name], cuts.get(name, ())))
            )
            widest = max(range(part.dim()), key=stock[name].__getitem__)
            whole = _joined(part, cuts.get(name, ()), strategy.mesh)
            state[prefix + name] = distribute_tensor(whole, world, [Shard(widest)], src_data_rank=None)

    def on_loading(_model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        strategy.reshard(model)
        for name, shape in stock.items():
            value, own = state.get(prefix + name), live[name]
            is_sharded = isinstance(value, DTensor)
            if value is not None and value.shape == shape and (name in changed or not is_sharded):
                whole = value.to(device).full_tensor() if is_sharded else value
                part = take(whole, cuts.get(name, ())).reshape(own.shape)
                assert isinstance(own, DTensor)
                state[prefix + name] = distribute_tensor(
                    part, own.device_mesh, own.placements, src_data_rank=None
                )
        state.update(
            {
                prefix + name: state[prefix + first]
                for name, first in doubles.items()
                if prefix + first in state
            }
        )

    model.register_state_dict_post_hook(on_saving)
    model.register_load_state_dict_pre_hook(on_loading)
    if hasattr(model, "save_pretrained"):
        _gather_to_save(model, strategy.ranks)


def _gather_to_save(model: Any, ranks: Ranks) -> None:
    stock = model.save_pretrained

    @wraps(stock)
    def save_pretrained(*args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        if state_dict is not None:
            return stock(*args, state_dict=state_dict, **kwargs)
        try:
            dist.monitored_barrier(ranks.control, timedelta(seconds=_ARRIVAL_S))
        except RuntimeError as error:
            raise BadInput("all ranks must call save_pretrained, unless you give it a state_dict") from error
        only_adapters = hasattr(type(model), "get_base_model")  # as peft saves them
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=only_adapters)
        state_dict = get_model_state_dict(model, options=whole)
        if ranks.rank == 0:
            stock(*args, state_dict=state_dict, **kwargs)
        return ranks.barrier()

    model.save_pretrained = save_pretrained


def _joined(part: Tensor, cuts: tuple[Cut, ...], mesh: Mesh) -> Tensor:
    for cut in cuts:
        wider = part.new_zeros([cut.size if dim == cut.dim else size for dim, size in enumerate(part.shape)])
        part = wider.index_copy_(cut.dim, cut.positions(part.device), part)
        dist.all_reduce(part, group=mesh.group(cut.axis))
    return part


def tell_trainers(model: Any, handle: Handle) -> None:
    """Sets the private marks by which accelerate wraps nothing more, and the Trainer saves on all ranks."""
    vars(model)["_is_accelerate_prepared"] = True
    ranks = handle.workload.ranks
    # A Trainer that is set up for FSDP saves and resumes a sharded model by itself, but not on a CPU. Both
    # `accelerate launch` and TrainingArguments then set this variable.
    is_expected = "FSDP_CPU_RAM_EFFICIENT_LOADING" in os.environ and ranks.device.type != "cpu"
    mark = "_is_distributed_loading_by_transformers"
    if (
        isinstance(handle.workload.strategy, FSDP2)
        and ranks.world_size > 1
        and hasattr(type(model), mark)
        and not is_expected
    ):
        from transformers.distributed import DistributedConfig

        vars(model)[mark] = True
        # The Trainer reads it. With the real sizes, transformers would gather even a state dict that it is
        # given, and so hang a job in which rank 0 saves alone.
        model.config.distributed_config = DistributedConfig()
