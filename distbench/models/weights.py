"""Builds a model with its parameters on the meta device, and supplies their values piece by piece.

Random weights come from the model's own constructor, which is run once for each slice of the
parameters while all others stay on the meta device. So every library keeps its own initialisation,
buffers such as RoPE frequencies are real, and the values depend on the seed alone. Where the
constructor computes one parameter from another, a slice is built together with those that it needs.
"""

import random
import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from distbench.errors import BadInput, ModelFault, first_line, is_out_of_memory
from distbench.models.cuts import Cut, cuts_of, part_shape, take
from distbench.models.linears import is_stack
from distbench.models.relations import Follower, LargeOnMeta, NoDrawsOnMeta, Tracer
from distbench.runtime.resources import trim_heap

SLICE_ELEMENTS = 2**24
MOST_SLICES = 32  # roughly; each slice costs one pass through the constructor
MOST_SLICE_ELEMENTS = 2**32  # 16 GiB in fp32, which lie on the device beside the shards
_ORDER = "_distbench_order"


class Stored(Protocol):
    """The pretrained value of one parameter or buffer."""

    def read(self, rows: slice = ...) -> Tensor: ...


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds for a model."""

    tensors: Mapping[str, Stored]  # by the model's names
    untied: list[str]  # parameters that the model ties, and the checkpoint stores with values of their own
    complete: bool  # a model may declare that the constructor's values will do for some parameters


class Pretrained(Protocol):
    def is_here(self) -> bool: ...
    def fetch(self) -> None: ...
    def contents(self) -> Contents | None: ...
    def load_whole(self) -> nn.Module: ...


@dataclass(frozen=True)
class Blueprint:
    construct: Callable[[], nn.Module]  # the plain constructor, which initialises its own weights
    kind: str | None
    changes: list[str] = field(default_factory=list)
    pretrained: Pretrained | None = None
    needs_values: bool = True  # a plan needs only the shapes
    commit: str | None = None  # on the hub


@dataclass
class Skeleton:
    module: nn.Module
    value_of: Callable[[str], Tensor]  # the whole parameter, by any of its names
    notes: list[str] = field(default_factory=list)
    stored: Mapping[str, Stored] = field(default_factory=dict)  # those of which a shard can be read alone


def seed_everything(*parts: int) -> None:
    seed = mix_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def mix_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0] >> 1)


def build_skeleton(blueprint: Blueprint, seed: int, device: torch.device, to_fill: bool = True) -> Skeleton:
    """One that is not `to_fill` only shows the model's structure, and downloads no weights."""

    def construct(real: Container[int] | None, mode: type[NoDrawsOnMeta] = NoDrawsOnMeta) -> nn.Module:
        seed_everything(seed, 0)
        return _construct(blueprint, real, device, mode())

    def on_meta() -> nn.Module:
        if not (to_fill and blueprint.needs_values):
            with suppress(Exception):  # a large buffer, or a constructor that reads a large tensor
                return _checked(construct((), LargeOnMeta), draws)
        return _checked(construct(real=()), draws)

    pretrained = blueprint.pretrained
    if pretrained and to_fill:
        pretrained.fetch()
    contents = pretrained.contents() if pretrained else None
    # What loads whole shows its structure only then, since transformers may untie two of its weights.
    load_whole = pretrained.load_whole if pretrained and pretrained.is_here() else None
    draws = blueprint.needs_values and not (contents and contents.complete)
    try:
        module = on_meta()
    except BadInput:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # If the fault is not the meta device's, this second build raises it again.
        whole = load_whole() if load_whole else construct(real=None)
        return _from_whole(whole, f"its constructor needs real weights ({first_line(error, 80)})")
    if pretrained and not contents:
        return _from_whole(
            load_whole() if load_whole else module, "only transformers can read its checkpoint"
        )
    value_of = _RandomWeights(blueprint, seed, device, module).value_of if draws else module.get_parameter
    return _from_checkpoint(module, contents, value_of, to_fill) if contents else Skeleton(module, value_of)


class _RandomWeights:
    """Runs the constructor for one slice at a time, and holds that slice alone."""

    def __init__(self, blueprint: Blueprint, seed: int, device: torch.device, module: nn.Module) -> None:
        self._blueprint, self._seed, self._device = blueprint, seed, device
        self._numbers = _numbers(module)
        self._slice_of = _slices(module)
        self._held: dict[int, dict[str, Tensor]] = {}
        self._checksums: dict[str, int] = {}

    def value_of(self, name: str) -> Tensor:
        index = self._slice_of[self._numbers[name]]
        if index not in self._held:
            self._held.clear()
            self._held[index] = self._build_slice(index)
        return self._held[index][name]

    def _build_slice(self, index: int) -> dict[str, Tensor]:
        own = {number for number in self._slice_of if self._slice_of[number] == index}
        needed = {origin for number in own for origin in self._origins[number] if origin >= 0}
        # Slices that share values must agree on them, so they all start from one seed.
        seed = (self._seed, 0 if self._entangled else index)

        def follower() -> Follower:
            return Follower(self._device, partial(mix_seed, *seed))

        # A constructor that moves one weight to another's device needs the second way. One that cannot
        # do with stand-ins at all needs the third, in which every parameter is real.
        ways = [] if self._entangled else [(own, NoDrawsOnMeta())]
        for real, mode in (*ways, (needed, follower())):
            try:
                return self._build(seed, real, own, mode)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
        return self._build(seed, range(sys.maxsize), own, follower())

    def _build(
        self, seed: tuple[int, int], real: Container[int], own: set[int], mode: NoDrawsOnMeta
    ) -> dict[str, Tensor]:
        trim_heap()
        seed_everything(*seed)
        built = _construct(self._blueprint, real, self._device, mode)
        values = {name: p.detach() for name, p in built.named_parameters(remove_duplicate=False)}
        for parameter in built.parameters():  # a module in a cycle would keep them until a collection
            parameter.data = parameter.new_empty(0)
        for name, number in self._numbers.items():
            if number in own and not mode.has_values(values[name]):
                raise ModelFault(f"the constructor leaves {name} on the meta device, without values")
            if number in self._shared and number in real and mode.has_values(values[name]):
                self._check_repeats(name, values[name])
        return {name: values[name] for name, number in self._numbers.items() if number in own}

    def _check_repeats(self, name: str, value: Tensor) -> None:
        checksum = zlib.crc32(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        if self._checksums.setdefault(name, checksum) != checksum:
            raise ModelFault(
                f"other weights are computed from {name}, but the constructor gives it other values each "
                "time it runs from one seed; draw them from the global generator of torch, NumPy or Python"
            )

    @cached_property
    def _origins(self) -> dict[int, set[int]]:
        """For each parameter, the parameters and the random draws that its values come from."""
        # Code that runs only for real weights shows in the first trace, unless it needs their values.
        for tracer in (Tracer(self._device), Tracer(None)):
            with suppress(Exception):
                seed_everything(self._seed, 0)
                traced = _construct(self._blueprint, (), self._device, tracer)
                if _numbers(traced) == self._numbers:
                    numbered = ((getattr(p, _ORDER), p) for p in traced.parameters())
                    return {number: tracer.origins(number, p) for number, p in numbered}
        return {number: {number} for number in self._slice_of}

    @cached_property
    def _shared(self) -> set[int]:
        """The origins that several slices need, or that the constructor makes and then drops."""
        users = defaultdict(set)
        for number, origins in self._origins.items():
            for origin in origins:
                users[origin].add(self._slice_of[number])
        dropped = {origin for origin in users if origin >= 0 and origin not in self._slice_of}
        return dropped | {origin for origin, slices in users.items() if len(slices) > 1}

    @property
    def _entangled(self) -> bool:
        return bool(self._shared)


def _numbers(module: nn.Module) -> dict[str, int]:
    return {name: getattr(p, _ORDER) for name, p in module.named_parameters(remove_duplicate=False)}


def _construct(
    blueprint: Blueprint, real: Container[int] | None, device: torch.device, mode: NoDrawsOnMeta
) -> nn.Module:
    """Runs the constructor. Parameters are numbered as they are made, and those not in `real` go to meta."""
    made = 0

    def divert(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal made
        if real is None or hasattr(parameter, _ORDER):  # the latter is a weight being tied
            return None
        original = parameter
        if made not in real:
            # The original stays marked with its stand-in, in case the constructor registers it twice.
            stand_in = getattr(parameter, "_distbench_stand_in", None)
            if stand_in is not None:
                return stand_in
            stand_in = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            parameter._distbench_stand_in = stand_in  # type: ignore[attr-defined]
            parameter = stand_in
        setattr(parameter, _ORDER, made)
        mode.register(made, original, parameter)
        made += 1
        return parameter

    hook = register_module_parameter_registration_hook(divert)  # type: ignore[arg-type]
    with hook, device, mode, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*meta parameter")  # load_state_dict in a constructor
        return blueprint.construct()


def _checked(module: nn.Module, needs_values: bool) -> nn.Module:
    for name, parameter in module.named_parameters():
        if needs_values and not hasattr(parameter, _ORDER):
            raise ValueError(f"{name} is a copy of another parameter")
    for prefix, part in module.named_modules():
        for name, value in (*part.named_buffers(recurse=False), *vars(part).items()):
            if isinstance(value, Tensor) and value.is_meta:
                raise ValueError(f"{prefix}.{name} is computed from a parameter")
    return module


def _slices(module: nn.Module) -> dict[int, int]:
    """The slice of each parameter, by its number. It must not depend on ranks or wrap policy."""
    sizes = sorted((getattr(p, _ORDER), p.numel()) for p in module.parameters())
    limit = max(SLICE_ELEMENTS, min(MOST_SLICE_ELEMENTS, sum(size for _, size in sizes) // MOST_SLICES))
    slice_of, index, used = {}, 0, 0
    for position, size in sizes:
        if used and used + size > limit:
            index, used = index + 1, 0
        slice_of[position] = index
        used += size
    return slice_of


def _from_whole(module: nn.Module, reason: str) -> Skeleton:
    values = {name: p.detach() for name, p in module.named_parameters(remove_duplicate=False)}
    return Skeleton(module, values.pop, [f"each rank built the whole model before sharding it: {reason}"])


def _from_checkpoint(
    module: nn.Module, contents: Contents, drawn: Callable[[str], Tensor], to_fill: bool
) -> Skeleton:
    stored = contents.tensors
    for name in contents.untied:
        tied = module.get_parameter(name)
        setattr(*_owner(module, name), nn.Parameter(torch.empty_like(tied), tied.requires_grad))
    for name, buffer in module.named_buffers(remove_duplicate=False):
        if to_fill and name in stored:
            buffer.data = stored[name].read().to(buffer.device)
    return Skeleton(module, lambda name: stored[name].read() if name in stored else drawn(name), [], stored)


def names_of_parameters(module: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Each parameter with all its names: several if it is tied."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def filler(
    skeleton: Skeleton,
    device: torch.device,
    convert: Callable[[Tensor], Tensor],
    convert_frozen: Callable[[Tensor], Tensor] | None = None,
) -> Callable[..., None]:
    """Returns fill(path), which gives real values to those parameters below `path` that still lack them.

    A parameter with cuts gets only this rank's part. fill(path, shard_of) may also leave out all rows but
    those of one shard of that part, where shard_of(name) gives (shard, shards).
    """
    module, cuts = skeleton.module, cuts_of(skeleton.module)
    # Owners are looked up now, since wrapping a unit may change the paths below it.
    pending = [
        (names, parameter.shape, parameter.requires_grad, [_owner(module, name) for name in names])
        for parameter, names in sorted(names_of_parameters(module).items(), key=_made_first)
    ]
    moved = lru_cache(maxsize=None)(lambda buffer: buffer.to(device))  # shared buffers stay shared
    for name, buffer in module.named_buffers(remove_duplicate=False):
        setattr(*_owner(module, name), moved(buffer))

    def value_of(name: str, shape: torch.Size, shard: int, shards: int, trains: bool) -> Tensor:
        converted, own_cuts = convert if trains else convert_frozen or convert, cuts.get(name, ())
        if (shards == 1 and not own_cuts) or not shape or name not in skeleton.stored:
            # FSDP refuses scalars, and the reference must have the same shapes.
            whole = torch.atleast_1d(skeleton.value_of(name))
            return converted(take(whole, own_cuts).to(device)).contiguous()
        part = part_shape(shape, own_cuts)
        rows = _rows_of_shard(name, part, shard, shards)
        own = converted(_read_rows(skeleton.stored[name], rows, own_cuts).to(device))
        value = own.new_empty(part)
        value[rows] = own
        return value

    def fill(path: str, shard_of: Callable[[str], tuple[int, int]] = lambda _: (0, 1)) -> None:
        prefix = f"{path}." if path else ""
        due = [entry for entry in pending if any(name.startswith(prefix) for name in entry[0])]
        pending[:] = [entry for entry in pending if not any(name.startswith(prefix) for name in entry[0])]
        if skeleton.stored:
            trim_heap()
        for names, shape, requires_grad, owners in due:
            value = value_of(names[0], shape, *shard_of(names[0]), requires_grad)
            parameter = nn.Parameter(value, requires_grad)
            del value
            for owner, attribute in owners:
                setattr(owner, attribute, parameter)

    return fill


def shards_as_matrix(name: str, shape: Sequence[int], shards: int) -> bool:
    """FSDP deals out the first dimension, which for 8 experts would leave all but 8 ranks with padding."""
    return is_stack(name, shape) and shape[0] % shards != 0


def _rows_of_shard(name: str, shape: torch.Size, shard: int, shards: int) -> slice:
    """As `torch.chunk` divides them. Of a stack that shards as one matrix, the experts that it touches."""
    each = shape[1] if shards_as_matrix(name, shape, shards) else 1
    count = -(-shape[0] * each // shards)
    return slice(shard * count // each, -(-(shard + 1) * count // each))


def _read_rows(stored: Stored, rows: slice, cuts: Sequence[Cut]) -> Tensor:
    """`rows` are counted in this rank's part."""
    others = [cut for cut in cuts if cut.dim]
    if len(others) == len(cuts):
        return take(stored.read(rows), others)
    wanted = next(cut for cut in cuts if not cut.dim).positions()[rows]
    first, end = (int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else (0, 0)
    return take(stored.read(slice(first, end)), others)[wanted - first]


def _made_first(entry: tuple[nn.Parameter, list[str]]) -> int:
    return getattr(entry[0], _ORDER, 0)


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute
