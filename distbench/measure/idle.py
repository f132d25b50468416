"""Finds the parameters that a step never reads, such as a vision tower's when the batch is text."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distbench.runtime.nested import tensors_in
from distbench.runtime.ranks import Ranks
from distbench.workload.workload import Workload

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict)
# These hand a tensor's values to Python, which may then choose what runs.
_TO_PYTHON = {"__bool__", "__int__", "__index__", "__float__", "__contains__", "item", "tolist", "numpy"}
_CHOICES = _TO_PYTHON | {"topk", "argmax", "multinomial", "nonzero", "unique"}
_TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # after the tensor itself
_VISION = re.compile("vision|visual|image_encoder")
_MOST_NAMED = 4


@dataclass(frozen=True)
class Idle:
    parameters: int
    modules: list[str]  # the outermost paths that hold nothing else
    notes: list[str]


class Reads(TorchFunctionMode):
    """Sees which parameters the forward passes compute with, whichever module does it."""

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        super().__init__()
        self._aliases = {name: names for names in workload.parameter_shapes for name in names}
        self._modules, units = workload.strategy.modules(model), workload.strategy.units(model)
        self._names = [name for name in self._aliases if name.rpartition(".")[0] in self._modules]
        self._in_unit: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            unit = next((path for path in _paths_to(name)[::-1] if path in units), "")
            for path in {unit, name.rpartition(".")[0]}:  # experts are gathered later than their block
                self._in_unit[path].append(name)
        self._read: set[str] = set()
        self._called: set[str] = set()
        self._chose: set[str] = set()  # the modules that looked at values, as a router does
        self._calls: list[str] = []
        self._watched: dict[int, tuple[Tensor, str]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, part in self._modules.items():
                if isinstance(part, torch.jit.ScriptModule):  # it takes no hooks, and shows no calls
                    self._read.update(name for name in self._names if path in ("", *_paths_to(name)))
                    continue
                stack.enter_context(part.register_forward_pre_hook(lambda *_, path=path: self._enter(path)))
                leave = part.register_forward_hook(lambda *_, path=path: self._leave(path), always_call=True)
                stack.enter_context(leave)
            stack.enter_context(self)
            yield

    def _enter(self, path: str) -> None:
        if path and not self._calls:  # backward is recomputing
            return
        self._calls.append(path)
        self._called.add(path)
        # Only now does a unit have its whole parameters, and they may be new objects each time.
        for name in self._in_unit.get(path, ()):
            if name not in self._read:
                owner, _, attribute = name.rpartition(".")
                held = self._modules[owner]._parameters  # its module may see it through a view
                tensor = (
                    held[attribute] if attribute in held else getattr(self._modules[owner], attribute, None)
                )
                if tensor is not None:
                    self._watched[id(tensor)] = tensor, name

    def _leave(self, path: str) -> None:
        if self._calls[-1:] == [path]:
            self._calls.pop()
        if not self._calls:
            self._watched.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if self._calls:
            name = getattr(func, "__name__", "")
            if name in _CHOICES:
                self._chose.add(self._calls[-1])
            if self._watched and _uses_values(name, output):
                for tensor in tensors_in(args[:1] if name in _TAKE_A_TEMPLATE else (args, kwargs)):
                    if id(tensor) in self._watched:
                        self._read.update(self._aliases[self._watched.pop(id(tensor))[1]])
        return output

    def unread(self, ranks: Ranks) -> set[str]:
        """The names of the parameters that no rank has read, and that no router might choose next time."""
        read = _on_any_rank(self._read | self._in_opaque_kernels(), self._names, ranks)
        chose = _on_any_rank(self._chose, list(self._modules), ranks)
        unread = set(self._names) - read
        routed = self._routed(unread, read, chose) if unread else set()
        spared = {
            alias
            for name in unread
            if not routed.isdisjoint(_paths_to(name))
            for alias in self._aliases[name]
        }
        return {alias for name in unread - spared for alias in self._aliases[name]}

    def _in_opaque_kernels(self) -> set[str]:
        """A layer that was called and showed no use of any parameter has a kernel of its own."""
        own: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            own[name.rpartition(".")[0]].append(name)
        leaves = (path for path in self._called if not list(self._modules[path].children()))
        unseen = (own[path] for path in leaves if self._read.isdisjoint(own[path]))
        return {alias for names in unseen for name in names for alias in self._aliases[name]}

    def _routed(self, unread: set[str], read: set[str], chose: set[str]) -> set[str]:
        """The members of a list that did not run while others did, if they are experts or values chose."""
        running = {path for name in read for path in _paths_to(name)}
        ran: dict[str, list[str]] = defaultdict(list)
        for path in running:
            ran[self._list_of(path)].append(path)
        routed = set()
        for path in {path for name in unread for path in _paths_to(name)} - running:
            members = self._list_of(path)
            if not (others := ran.get(members)):
                continue
            kind, owner = type(self._modules.get(path)), members.rpartition(".")[0]
            alike = any(type(self._modules.get(other)) is kind for other in others)
            # By the list's owner or by a router beside the list. What a member chose is its own affair.
            chosen = any(
                owner in ("", *_paths_to(chooser)) and set(others).isdisjoint(_paths_to(chooser))
                for chooser in chose
            )
            if "expert" in members.rpartition(".")[2].lower() or (alike and chosen):
                routed.add(path)
        return routed

    def _list_of(self, path: str) -> str:
        """What the members of one list have in common. Numbered attributes are a list too."""
        parent = path.rpartition(".")[0]
        return parent if isinstance(self._modules.get(parent), _LISTS) else re.sub(r"\d+$", "*", path)


def _uses_values(function: str, output: Any) -> bool:
    """Asking for a shape, a dtype or a device is no use. Triton asks for the address."""
    if function.endswith("_like") or function.startswith("new_"):
        return False
    return function in _TO_PYTHON or function == "data_ptr" or any(True for _ in tensors_in(output))


def _paths_to(name: str) -> list[str]:
    """a, a.b and a.b.c for a.b.c."""
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps) + 1)]


def _on_any_rank(own: set[str], among: list[str], ranks: Ranks) -> set[str]:
    """Each rank sends one bit a name."""
    bits = sum(1 << index for index, name in enumerate(among) if name in own)
    if ranks.control is not None:  # a plan's rank has no peers
        bits = reduce(or_, ranks.gather(bits))
    return {name for index, name in enumerate(among) if bits >> index & 1}


def describe_idle(unread: set[str], workload: Workload) -> Idle:
    sizes = {names: math.prod(shape) for names, shape in workload.parameter_shapes.items()}
    idle = {names: size for names, size in sizes.items() if unread.issuperset(names)}
    running = {path for names in sizes.keys() - idle.keys() for name in names for path in _paths_to(name)}
    held: dict[str, int] = defaultdict(int)
    for names, size in idle.items():
        held[next(path for path in _paths_to(names[0]) if path not in running)] += size
    count = sum(held.values())
    if not count:
        return Idle(0, [], [])
    verb, they = ("runs", "it holds") if len(held) == 1 else ("run", "they hold")
    share = 100 * count / sum(sizes.values())
    note = (
        f"{_listed(sorted(held, key=lambda path: -held[path]))} never {verb}: {they} {count:,} parameters "
        f"({f'{share:.1f}' if share >= 0.1 else 'under 0.1'}% of all), which take memory and add no FLOPs"
    )
    of_transformers = workload.config.model.build is None
    if of_transformers and workload.batches.kind == "causal_lm" and any(map(_VISION.search, held)):
        note += "; model.kind=image_text_to_text runs the images" + " on synthetic data" * (
            workload.config.data != "synthetic"
        )
    return Idle(count, list(held), [note])


def _listed(paths: list[str]) -> str:
    names = list(paths)
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def find_idle(model: nn.Module, workload: Workload, run: Callable[[], object]) -> Idle:
    """Watches the untimed eager steps that `run` takes, and describes what they never read."""
    reads = Reads(model, workload)
    with reads.watching():
        run()
    return describe_idle(reads.unread(workload.ranks), workload)
