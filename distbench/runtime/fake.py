"""Fake tensors, which have shapes and no values, and a process group without peers.

torch's private APIs for both are here alone.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from distbench.parallel.strategy import device_mesh
from distbench.runtime.ranks import Ranks

__all__ = ["FakeTensor", "active_fake_mode", "fake_mode", "fake_ranks", "finished_collective"]


class _Mode(FakeTensorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The experts' product takes any precision, but its fake insists on bf16.
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            with self:
                return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).to(
                    args[0].dtype
                )
        return super().__torch_dispatch__(func, types, args, kwargs)


def fake_mode() -> FakeTensorMode:
    """Its tensors mix with real ones, such as buffers and token ids."""
    logging.getLogger(FakeTensor.__module__).setLevel(logging.CRITICAL)  # it logs each error that it raises
    return _Mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def fake_ranks(world_size: int, local_size: int) -> Iterator[Ranks]:
    """This process as rank 0, which has the largest shards."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # the import registers the back end

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        yield Ranks(0, world_size, local_size, torch.device("cpu"), None)
    finally:
        device_mesh.cache_clear()
        dist.destroy_process_group()


def finished_collective(func: Any, args: Any) -> Any:
    """What an operator of c10d returns: its outputs, if it has any, and a handle to wait on."""
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work
