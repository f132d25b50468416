"""Runs code without its arithmetic, and writes down what each operator allocates, moves and multiplies."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from distbench.measure.counting import collective_of, tensor_bytes
from distbench.measure.products import is_attention, is_packed, named_arguments, op_flops
from distbench.plan.routing import CHOICES, OneHots, balanced_choice
from distbench.runtime.fake import FakeOperators, FakeTensor, active_fake_mode, fake_mode, finished_collective
from distbench.runtime.nested import tensors_in

_aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_MOST_REAL_ELEMENTS = 2**22
_UNKNOWN_ANSWERS = {_aten._local_scalar_dense.default: 0, _aten.equal.default: False}
_FREE = ("_unsafe_view", "all_gather_copy_in", "zeros_like")  # the last makes the optimizer's state, once
_LOOK_UPS = ("embedding", "gather", "index", "index_select", "scatter_", "index_copy_")  # touch only a part


class Segment(NamedTuple):
    """A part of a step."""

    round: int  # the micro-step, or the pass of generation
    phase: str
    place: str  # the stack of blocks
    block: int = 0
    in_block: bool = False  # or on the way after it


@dataclass
class Holding:
    """One storage."""

    kind: str  # it may be learnt later, as when a buffer turns out to be a gradient
    stream: int
    size: int = 0


@dataclass
class Record:
    changes: list[tuple[Segment | None, Holding, int]] = field(default_factory=list)
    work: dict[Segment | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


class Ledger(TorchDispatchMode):
    """Floating-point tensors are fake. Small integer ones stay real, since models branch on masks and ids."""

    def __init__(self, gloo_buffers: bool, generates: bool = False) -> None:
        super().__init__()
        self.fake = fake_mode()
        self._operators = FakeOperators(self.fake)
        self.record = Record()
        self.segment: Segment | None = None  # None outside the step that counts
        self.kind = "parameters"  # of what is allocated now
        self._gloo_buffers = gloo_buffers
        self._generates, self._one_hots = generates, OneHots()
        self._held: dict[int, Holding] = {}
        self._streams = [torch.cpu.current_stream()]

    @contextmanager
    def watching(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resize_and_note(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self._note(storage).kind = "communication"  # only FSDP does this, to gathered parameters
            return storage

        with mock.patch.object(UntypedStorage, "resize_", resize_and_note), self:
            yield

    def hold(self, tensors: Iterable[Any], kind: str | None = None) -> list[Holding]:
        local = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        holdings = [
            self._note(tensor.untyped_storage())
            for tensor in local
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        ]
        for holding in holdings:
            holding.kind = kind or holding.kind
        return holdings

    def backdate(self, tensors: Iterable[Any]) -> None:
        """What the first step leaves behind is there throughout every later one."""
        lasting = {id(holding): holding for holding in self.hold(tensors)}
        others = [change for change in self.record.changes if id(change[1]) not in lasting]
        self.record.changes[:] = [*((None, holding, holding.size) for holding in lasting.values()), *others]

    def enter(self, segment: Segment | None) -> None:
        self.segment = segment
        self._change(Holding(self.kind, 0), 0)  # so that a segment that allocates nothing has a level too

    def communicate(self, collective: str, size: int) -> None:
        self.record.work[self.segment].update({collective: size, f"{collective} calls": 1})

    def charge(self, work: Counter[str], scratch: int) -> None:
        """Writes down work that was not run, and the bytes that it holds for a moment."""
        self.record.work[self.segment].update(work)
        self._hold_briefly(scratch, self.kind)

    def _hold_briefly(self, size: int, kind: str) -> None:
        scratch = Holding(kind, 0)
        self._change(scratch, size)
        self._change(scratch, 0)

    def _note(self, storage: UntypedStorage) -> Holding:
        key = storage._cdata
        if key not in self._held:
            if (stream := torch.cpu.current_stream()) not in self._streams:
                self._streams.append(stream)
            number = self._streams.index(stream)
            self._held[key] = Holding("communication" if number else self.kind, number)
            weakref.finalize(storage, lambda: self._change(self._held.pop(key), 0)).atexit = False
        if self._held[key].size != storage.nbytes():
            self._change(self._held[key], storage.nbytes())
        return self._held[key]

    def _change(self, holding: Holding, size: int) -> None:
        self.record.changes.append((self.segment, holding, size - holding.size))
        holding.size = size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE and type(args[0]) is FakeTensor:  # two of every three calls
            return args[0].fake_device
        # A DTensor comes back as operators on this rank's part, and torchao's float8 on its bytes and scale.
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        # DTensor works out whole shapes under a fake mode of its own, and holds none of that.
        if func.namespace in ("prim", "profiler") or active_fake_mode():
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            self._collective(func, args)
            return finished_collective(func, args)
        inputs = list(tensors_in((args, kwargs)))
        output = self._run(func, args, kwargs, inputs)
        if not func.is_view:
            outputs = list(tensors_in(output))
            self.hold(outputs)
            self._count(func, args, kwargs, output, inputs, outputs)
        if func.overloadpacket.__name__ == "chunk_cat":
            self.hold(args[0], "whole gradients")
            self.hold([kwargs["out"]], "communication")
        return output

    def _run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        in_place = func.overloadpacket.__name__.endswith("_") and torch.Tag.inplace_view not in func.tags
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if all_real and (
            func.is_view or func._schema.is_mutable or (needs_values and func != _aten.index.Tensor)
        ):
            return func(*args, **kwargs)
        if func in _UNKNOWN_ANSWERS:
            return _UNKNOWN_ANSWERS[func]
        if (known := self._one_hots.answer(func, args, kwargs)) is not None:
            return known
        if in_place and len(func._schema.returns) < 2:
            self._one_hots.see(func, args)
            return args[0] if func._schema.returns else None
        if needs_values and func == _aten.index.Tensor:
            args = (args[0], [each for index in args[1] for each in _as_positions(index)])
        output = self._operators.run(func, args, kwargs)
        if all_real and all(map(_is_small, tensors_in(output))):
            return func(*args, **kwargs)
        if func.is_view:
            return output
        if type(output) is FakeTensor:
            output = _zeros_if_index(output)
        else:
            output = tree_map_only(FakeTensor, _zeros_if_index, output)
        return self._routed(func, args, kwargs, output) if func in CHOICES else output

    def _routed(self, func: Any, args: Any, kwargs: Any, output: Any) -> Any:
        """Takes a choice among scores to be a router's, unless it is that of the next token."""
        if self._generates and not (self.segment and self.segment.in_block):
            return output
        self.record.work[self.segment][f"choices by {func.overloadpacket.__name__}"] += 1
        indices = output if isinstance(output, Tensor) else output[1]
        if not isinstance(indices, FakeTensor):
            indices.copy_(balanced_choice(func, args, kwargs, indices))
        return output

    def _collective(self, func: Any, args: Any) -> None:
        if collective := collective_of(func):
            size = max(map(tensor_bytes, args))
            self.communicate(collective, size)
            if self._gloo_buffers and collective != "all_reduce":
                self._hold_briefly(size, "communication")

    def _count(
        self, func: Any, args: Any, kwargs: Any, output: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        name, work = func.overloadpacket.__name__, self.record.work[self.segment]
        if "empty" in name or name in _FREE or not (inputs or outputs):
            return
        sizes = [_touched_bytes(tensor) for tensor in (*inputs, *outputs)]
        moved = sum(sizes) - (max(sizes) if name in _LOOK_UPS else 0)
        if name.startswith(("_foreach", "_fused")) and not outputs:
            moved += tensor_bytes(args[0])  # written in place
        flops = op_flops(func, args, kwargs, output)
        if flops and is_attention(func):
            named = named_arguments(func, args, kwargs)
            # The kernels skip the masked half, and their backward redoes the scores.
            causal = named.get("is_causal") or is_packed(func)
            share = (0.5 if causal else 1) * (1.25 if name.endswith("backward") else 1)
            work.update({"attention flops": int(share * flops), "attention bytes": moved, "kernels": 1})
        elif flops:
            kind = "float8" if name == "_scaled_mm" else "matmul"
            work.update({f"{kind} flops": flops, f"{kind} bytes": moved, "kernels": 1})
        elif func.namespace == "fsdp" or torch.cpu.current_stream() is not self._streams[0]:
            work.update({"copied bytes": moved, "kernels": 1})
        else:
            work.update({"pointwise bytes": moved, "pointwise kernels": 1})


def unwatched() -> AbstractContextManager[Any]:
    """Hides what runs from the ledger, and from selective checkpointing."""
    return _disable_current_modes()


def _is_small(tensor: Tensor) -> bool:
    return tensor.dim() == 0 if tensor.is_floating_point() else tensor.numel() <= _MOST_REAL_ELEMENTS


def _zeros_if_index(tensor: Tensor) -> Tensor:
    """What is chosen by values, such as the next token, is taken to be the first."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta or not _is_small(tensor):
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A fake tensor cannot be indexed by a mask, since the shape depends on the mask's values."""
    is_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
    return index.nonzero(as_tuple=True) if index is not None and is_mask else (index,)


def _touched_bytes(tensor: Tensor) -> int:
    """A broadcast tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if tensor.layout == torch.strided else 0
