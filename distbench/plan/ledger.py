"""Runs code without its arithmetic, and writes down what each operator allocates, moves and multiplies."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from distbench.errors import BadInput
from distbench.measure.counting import collective_of, is_recomputing, line_of, message_bytes, tensor_bytes
from distbench.measure.products import factors, is_attention, is_packed, op_flops
from distbench.parallel.mesh import EXPERT, TENSOR, Mesh
from distbench.plan.fusion import Fusion, Piece
from distbench.plan.needed import NEEDED, Needed
from distbench.plan.routing import CHOICES, OneHots, balanced_choice
from distbench.runtime.fake import (
    FakeTensor,
    active_fake_mode,
    finished_collective,
    is_on_meta,
    is_plain_view,
)
from distbench.runtime.nested import map_tensors, tensors_in
from distbench.runtime.operators import named_arguments
from distbench.runtime.weightless import MOST_REAL_ELEMENTS, Weightless

# zeros_like makes the optimizer's state, once.
_FREE = ("_unsafe_view", "all_gather_copy_in", "zeros_like", "count_flops")
_LOOK_UPS = ("embedding", "gather", "index", "index_select", "scatter_", "index_copy_")  # touch only a part
_ALWAYS_MAPPED = 2**25  # glibc maps a tensor of this size anew each time, so that each of its pages faults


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


class Ledger(Weightless):
    def __init__(
        self, gloo_buffers: Container[str] = (), generates: bool = False, mesh: Mesh | None = None
    ) -> None:
        """On the lines in `gloo_buffers`, a collective holds a copy of its message."""
        super().__init__()
        self.record = Record()
        self.segment: Segment | None = None  # None outside the step that counts
        self.tied_shapes: set[torch.Size] = set()  # of the weights that several modules share
        self.needed: Needed | None = None  # while the step runs
        self.kind = "parameters"  # of what is allocated now
        self._gloo_buffers, self._mesh = gloo_buffers, mesh
        self._generates, self._one_hots = generates, OneHots()
        self._fusion = Fusion()
        self._held: dict[int, Holding] = {}
        self._streams = [torch.cpu.current_stream()]

    @contextmanager
    def watching(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resize_and_note(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)
            self._count_fresh(size)
            self._note(storage).kind = "communication"  # only FSDP does this, to gathered parameters
            return storage

        with mock.patch.object(UntypedStorage, "resize_", resize_and_note), self:
            yield

    @contextmanager
    def counting_needed(self, model: nn.Module) -> Iterator[None]:
        self.needed = Needed(model, self._mesh.size(TENSOR) if self._mesh else 1)
        with self.needed.following():
            yield

    def hold(self, tensors: Iterable[Any], kind: str | None = None) -> list[Holding]:
        local = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        holdings = [
            self._note(tensor.untyped_storage())
            for tensor in local
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not is_on_meta(tensor)
        ]
        for holding in holdings:
            holding.kind = kind or holding.kind
        return holdings

    def backdate(self, tensors: Iterable[Any], kind: str) -> None:
        """What the first step leaves behind is there throughout every later one."""
        lasting = {id(holding): holding for holding in self.hold(tensors, kind)}
        others = [change for change in self.record.changes if id(change[1]) not in lasting]
        self.record.changes[:] = [*((None, holding, holding.size) for holding in lasting.values()), *others]

    def enter(self, segment: Segment | None) -> None:
        self.segment = segment
        self._fusion.end([], [], Counter())
        self._change(Holding(self.kind, 0), 0)  # so that a segment that allocates nothing has a level too

    def communicate(self, line: str, collective: str, size: int, calls: int = 1) -> None:
        key = traffic_key(line, collective)
        self.record.work[self.segment].update({key: size, f"{key} calls": calls, "collectives": calls})

    def charge(self, work: Counter[str], scratch: int) -> None:
        """Writes down work that was not run, and the bytes that it holds for a moment."""
        again = self._in_backward and is_recomputing()  # which the model does not need
        self.record.work[self.segment].update({k: n for k, n in work.items() if not (again and k in NEEDED)})
        self._hold_briefly(scratch, self.kind)

    def end_kernel(self, values: Any) -> None:
        """Ends the fused kernel, with these tensors in memory."""
        tensors = list(tensors_in(values))
        needed = self._pieces(tensors, [_touched_bytes(tensor) for tensor in tensors])
        self._fusion.end(needed, [], self.record.work[self.segment])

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

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if is_plain_view(func, args) and not active_fake_mode():  # half of all operators, and all free
            return self.fake_operators.view(func, args, kwargs)
        # DTensor would take a third of a plan's time to work out that an optimizer updates shards in place.
        if DTensor in types and func.__name__.startswith(("_foreach", "_fused")) and not func._schema.returns:
            args = map_tensors(args, lambda each: getattr(each, "_local_tensor", each))
            types = {type(each) for each in tensors_in((args, kwargs))}
        return super().dispatch(func, types, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if func.namespace == "c10d":
            self._collective(func, args)
            return finished_collective(func, args)
        if collective_of(func):  # through shared memory
            self.hold(args[1] if "reduce" in func.__name__ else (), "whole gradients")
            return self._collective(func, args)
        if func is torch.ops.aten.add.Tensor and self._adds_in_place(*args):
            self._count(func, args, kwargs, args[0], inputs, inputs[:1])
            return args[0]
        if (output := self._one_hots.answer(func, args, kwargs)) is None:
            output = super().run(func, args, kwargs, inputs)
        self._one_hots.see(func, args)
        if func in CHOICES and isinstance(args[0], FakeTensor):
            self._route(func, args, kwargs, output)
        if not func.is_view:
            outputs = list(tensors_in(output))
            self.hold(outputs)
            self._count(func, args, kwargs, output, inputs, outputs)
            if self.needed and self.segment:
                self.needed.see(
                    func, args, kwargs, output, self.record.work[self.segment], self.segment.phase
                )
        if func.overloadpacket.__name__ == "chunk_cat":
            self.hold(args[0], "whole gradients")
            self.hold([kwargs["out"]], "communication")
        return output

    @property
    def _in_backward(self) -> bool:
        return self.segment is not None and self.segment.phase == "backward"

    def _adds_in_place(self, so_far: Tensor, more: Any) -> bool:
        """Autograd sums the gradients of a tied weight in place, but not while a mode watches it."""
        alike = isinstance(more, Tensor) and so_far.shape == more.shape and more.shape in self.tied_shapes
        return self._in_backward and alike and not torch.is_grad_enabled() and so_far._base is None

    def _route(self, func: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Takes a choice among scores to be a router's, unless it is that of the next token."""
        if self._generates and not (self.segment and self.segment.in_block):
            return
        self.record.work[self.segment][f"choices by {func.overloadpacket.__name__}"] += 1
        indices = output if isinstance(output, Tensor) else output[1]
        if not isinstance(indices, FakeTensor):
            indices.copy_(balanced_choice(func, args, kwargs, indices))

    def _collective(self, func: Any, args: Any) -> None:
        if collective := collective_of(func):
            line, size = line_of(args, self._mesh), message_bytes(collective, args)
            self.communicate(line, collective, size)
            if self.needed:
                self.needed.see_collective(collective, line, args)
            if line in self._gloo_buffers and collective in ("all_gather", "reduce_scatter"):
                self._hold_briefly(size, "communication")
                self._count_fresh(size)
            if line in (TENSOR, EXPERT) and not (first := next(tensors_in(args))).is_floating_point():
                _as_from_alike_peers(collective, first, args[1])

    def _count_fresh(self, *sizes: int) -> None:
        self.record.work[self.segment]["fresh bytes"] += sum(size for size in sizes if size >= _ALWAYS_MAPPED)

    def _count(
        self, func: Any, args: Any, kwargs: Any, output: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        name, work = func.overloadpacket.__name__, self.record.work[self.segment]
        if not func._schema.is_mutable and name not in _FREE:
            self._count_fresh(*(each.nbytes for each in outputs if each.layout == torch.strided))
        if "empty" in name or name in _FREE or not (inputs or outputs):
            return
        sizes = [_touched_bytes(tensor) for tensor in (*inputs, *outputs)]
        if name in _LOOK_UPS:
            sizes[sizes.index(max(sizes))] = 0
        moved = sum(sizes)
        read, written = self._pieces(inputs, sizes), self._pieces(outputs, sizes[len(inputs) :])
        if name.startswith(("_foreach", "_fused")) and not outputs:
            moved += tensor_bytes(args[0])  # written in place
        flops = op_flops(func, args, kwargs, output)
        if flops and is_attention(func):
            named = named_arguments(func, args, kwargs)
            # The kernels skip the masked half, and their backward redoes the scores.
            causal = named.get("is_causal") or is_packed(func)
            share = (0.5 if causal else 1) * (1.25 if name.endswith("backward") else 1)
            masked = any(named.get(key) is not None for key in ("attn_bias", "attn_mask"))
            kind, keys = "masked attention" if masked else "attention", args[name.endswith("backward") + 1]
            work.update({f"{kind} flops": int(share * flops), f"{kind} bytes": moved, "kernels": 1})
            work[f"{kind} flops a key"] += int(share * flops) // keys.shape[-2]
        elif flops:
            kind = _kind_of_product(func, args)
            work.update({f"{kind} flops": flops, f"{kind} bytes": moved, "kernels": 1})
        elif func.namespace == "fsdp" or torch.cpu.current_stream() is not self._streams[0]:
            work.update({"copied bytes": moved, "kernels": 1})
        else:
            work.update({"pointwise bytes": moved, "pointwise kernels": 1})
            return self._fusion.join(read, written, work, self._in_backward and not is_recomputing())
        if flops and not is_attention(func) and self._in_backward and not is_recomputing():
            work["recomputed bytes"] += self._fusion.recomputed(read)
        self._fusion.end(read, written, work)

    def _pieces(self, tensors: list[Tensor], sizes: list[int]) -> list[Piece]:
        """A storage goes by its holding, which unlike its address is never used again."""
        return [
            Piece(id(holding), int(tensor.storage_offset()), size, holding.size)
            for tensor, size in zip(tensors, sizes, strict=False)
            if size and (holding := self._held.get(tensor.untyped_storage()._cdata))
        ]


def _kind_of_product(func: Any, args: Any) -> str:
    name = func.overloadpacket.__name__
    if name == "_scaled_mm":
        return "float8"
    if "grouped_mm" in name or "convolution" in name:
        return "grouped" if "grouped_mm" in name else "convolution"
    # The fastest kernels of a GPU need each row to start at a multiple of 16 bytes.
    pair = [side for side in factors(func, args) if side.dim() > 1]
    rows = [max(side.stride()[-2:]) for side in pair] + [side.shape[-1] for side in pair[1:]]
    return "unaligned" if any(row * pair[0].itemsize % 16 for row in rows) else "matmul"


def traffic_key(line: str, collective: str) -> str:
    return f"{collective} over {line}"


def _as_from_alike_peers(collective: str, result: Tensor, own: Tensor) -> None:
    """Gives a router's choices and counts the values that they have if every rank chose as this one."""
    if isinstance(result, FakeTensor) or isinstance(own, FakeTensor):
        if collective == "all_to_all":
            raise BadInput(
                f"parallel.expert cannot be planned for more than {MOST_REAL_ELEMENTS:,} choices of "
                "an expert on a rank; lower batch_size or seq_len"
            )
    elif collective == "all_gather":
        result.copy_(own.expand_as(result))
    elif collective == "all_to_all":
        result.copy_(own)


def unwatched() -> AbstractContextManager[Any]:
    """Hides what runs from the ledger, and from selective checkpointing."""
    return _disable_current_modes()


def _touched_bytes(tensor: Tensor) -> int:
    """A broadcast tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if tensor.layout == torch.strided else 0
