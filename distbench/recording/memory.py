"""The peak memory of a user's steps: the allocator's on a GPU, and on a CPU that of one profiled step."""

import gc
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

from distbench.live.handle import handle_of
from distbench.measure.memory import resident_storages, rise_of, storage_key
from distbench.measure.profile import muted_stderr
from distbench.parallel.strategy import local, local_bytes


def is_profiled() -> bool:
    """Two profilers cannot run at once, and the user's may be about to start."""
    kinds = (profile, torch.autograd.profiler.profile)
    gc.collect()
    return any(issubclass(type(each), kinds) for each in gc.get_objects())


class CpuStep:
    """Begins when it is made."""

    def __init__(self, model: nn.Module) -> None:
        handle = handle_of(model)
        self._weights, parts = list(model.parameters()), (handle.wrapper if handle else model).modules()
        self._ddp: Any = next((part for part in parts if isinstance(part, DistributedDataParallel)), None)
        self._had_rebuilt = self._ddp and self._ddp._has_rebuilt_buckets
        self._gradients = {
            storage_key(local(each.grad)): (each, weakref.ref(each.grad))
            for each in self._weights
            if each.grad is not None and not each.grad.is_sparse
        }
        self._resident = resident_storages()
        for key in self._bucket_storages() if self._ddp else ():
            self._resident.pop(key, None)
        self._profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        with muted_stderr():
            self._profiler.start()

    def _bucket_storages(self) -> set[int]:
        """DDP's buckets are counted apart, but gradients that were views of them may still show."""
        shapes = {weight.shape for weight in self._weights}
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape in shapes)
        return {storage_key(each) for each in tensors if each._base is not None and each._base.dim() == 1}

    def end(self) -> int:
        with muted_stderr():
            self._profiler.stop()
        # The profiler misses the freeing of what was there before it, as when a step begins with zero_grad.
        replaced = {
            key
            for key, (each, old) in self._gradients.items()
            if each.grad is not None and each.grad is not old()
        }
        buckets = 0
        if self._ddp and self._had_rebuilt == self._ddp._has_rebuilt_buckets:  # or the profiler has seen them
            buckets = local_bytes(weight for weight in self._weights if weight.requires_grad)
        resident = sum(size for key, size in self._resident.items() if key not in replaced)
        return resident + buckets + rise_of(self._profiler)[0]


def allocator_peaks(device: torch.device) -> tuple[int, int]:
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
