"""The settings that `tune` chooses among. A key that the user typed keeps the value, or values, typed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distbench.config.command_line import Settings
from distbench.config.compose import sweep_values
from distbench.config.degrees import check_divides, divisors, ranks_for, rows_a_rank
from distbench.config.grid import whole_number
from distbench.config.keys import Role
from distbench.config.schema import DEGREES, Config
from distbench.config.strategies import SHARDED, STRATEGIES
from distbench.errors import BadInput
from distbench.results.meshes import DEGREE_KEYS

MOST_VALUES = 64  # of one key
_LARGEST_BATCH = 2**24
_DEFAULT_BATCHES = [2**power for power in range(11)]
MODES = ["none", "selective", "alternate", "full"]  # of checkpointing; each keeps less than the one before
Axis = list[Settings]  # alternatives
Choices = dict[str, list[str]]


class Degrees(NamedTuple):
    tensor: int = 1
    context: int = 1
    expert: int = 1

    @property
    def ranks_a_batch(self) -> int:
        return self.tensor * self.context


NO_DEGREES = Degrees()


@dataclass(frozen=True)
class Space:
    """The meshes that the ranks and the batch allow. Only a plan tells whether the model does."""

    config: Config
    typed: Choices
    world_size: int
    node_size: int
    global_batch: int | None
    own_strategy: Settings = field(default_factory=dict)  # of the user's file, if no search would try it

    def axes(self, mesh: Degrees) -> list[Axis]:
        axes = find_axes(self.config, self.typed, self.world_size, self.node_size, self.global_batch, mesh)
        if self.own_strategy and mesh == NO_DEGREES:
            axes[1].append(self.own_strategy)
        return axes

    def size(self, mesh: Degrees) -> int:
        return math.prod(map(len, self.axes(mesh)))

    def refusal(self, mesh: Degrees) -> BadInput | None:
        try:
            self.axes(mesh)
        except BadInput as error:
            return error
        return None

    @property
    def free_axes(self) -> list[str]:
        return [axis for axis in DEGREES if f"parallel.{axis}" not in self.typed]

    @property
    def asked(self) -> list[Degrees]:
        """Each combination of the typed degrees, with the others at 1."""
        values = (map(int, self.typed.get(key, ["1"])) for key in DEGREE_KEYS)
        return list(itertools.starmap(Degrees, itertools.product(*values)))

    def starts(self) -> list[Degrees]:
        """The meshes that were asked for. Raises BadInput if there is none.

        One with more data-parallel ranks than the global batch allows gives way to the nearest with fewer.
        """
        starts = []
        for mesh in (mesh for mesh in self.asked if self.world_size % math.prod(mesh) == 0):
            pairs = itertools.product(self._degrees(mesh, "tensor"), self._degrees(mesh, "context"))
            wider = (Degrees(*pair, mesh.expert) for pair in pairs)
            suited = [each for each in wider if not self.refusal(each)]
            least = min((each.ranks_a_batch for each in suited), default=0)
            starts += [each for each in suited if each.ranks_a_batch == least]
        if not starts and (refusal := self.refusal(self.asked[0])):
            raise refusal
        return starts

    def above(self, mesh: Degrees, axis: str) -> Iterator[Degrees]:
        """The meshes that differ from this one in a larger degree of one axis, the smallest first."""
        larger = (mesh._replace(**{axis: n}) for n in self._degrees(mesh, axis) if n > getattr(mesh, axis))
        return (each for each in larger if not self.refusal(each))

    def _degrees(self, mesh: Degrees, axis: str) -> list[int]:
        if axis not in self.free_axes or (axis == "context" and not self.config.trains):
            return [getattr(mesh, axis)]
        # Tensor ranks talk in every layer, which the network between nodes is too slow for.
        return divisors(self.node_size if axis == "tensor" else self.world_size)


def take_choices(settings: Settings, config_dir: str | None) -> Choices:
    """Removes the searched keys from `settings`."""
    choices = {
        key.lstrip("+"): sweep_values(key.lstrip("+"), settings.pop(key), config_dir, MOST_VALUES)
        for key in list(settings)
        if key.lstrip("+") in Role.SEARCHED.keys
    }
    if len(backends := sweep_values("compile", settings.get("compile", "none"), config_dir, MOST_VALUES)) > 1:
        choices["compile"] = backends
        del settings["compile"]
    if choices.get("batch_size") == ["auto"]:  # which is what the search does anyway
        del choices["batch_size"]
    for key, values in choices.items():
        if not 0 < len(values) <= MOST_VALUES:
            raise BadInput(f"tune takes from 1 to {MOST_VALUES} values of {key}")
    for key in choices.keys() & DEGREE_KEYS:
        choices[key] = list(map(str, sorted({whole_number(key, text) for text in choices[key]})))
    return choices


def find_axes(
    config: Config,
    typed: Choices,
    world_size: int,
    node_size: int,
    global_batch: int | None,
    mesh: Degrees = NO_DEGREES,
) -> list[Axis]:
    """Those of one mesh. The first is the batch, smallest first. The others start with the likeliest one."""
    parallel = replace(config.parallel, tensor=mesh.tensor, context=mesh.context, expert=mesh.expert)
    for axis, degree in parallel.degrees.items():
        check_divides(axis, degree, ranks_for(axis, parallel, world_size, 1))
    degrees = {key: str(n) for key, n in zip(DEGREE_KEYS, mesh, strict=True) if n > 1 or key in typed}
    strategies = [each | degrees for each in _strategies(config, typed, world_size, node_size, mesh)]
    shards = world_size > 1 and any(each["parallel"] in SHARDED for each in strategies)
    usual = {
        "parallel.reshard_after_forward": ["true", "false"] if shards else [],
        "recipe": ["tuned", "stock"],
        "compile": [],
    }
    axes = [_checkpointing(config, typed)]
    axes += [[{key: text} for text in typed.get(key, values)] for key, values in usual.items()]
    if "model.wrap" in typed:
        axes.append([{"model.wrap": text} for text in typed["model.wrap"]])
    elif shards:
        axes.append([{}, *({"model.wrap": name} for name in ("size", "root") if name != config.model.wrap)])
    batches = _batches(config, typed, world_size // mesh.ranks_a_batch, global_batch)
    return [batches, strategies, *filter(None, axes)]


def _checkpointing(config: Config, typed: Choices) -> Axis:
    """Each mode with each share that was typed. A share without checkpointing would be refused."""
    shares = [{"checkpoint_share": text} for text in typed.get("checkpoint_share", ())] or [{}]
    # A file of the user's may set one, which only the command line can take back.
    whole = {"checkpoint_share": "1"} if shares == [{}] and config.checkpoint_share != 1 else {}
    modes = typed.get("checkpointing", MODES if config.trains else [])
    return [
        {"checkpointing": mode} | each for mode in modes for each in ([whole] if mode == "none" else shares)
    ]


def recomputes_no_more(alternative: Settings, mode: str, share: float) -> bool:
    if alternative["checkpointing"] not in MODES[: MODES.index(mode) + 1]:
        return False
    own = float(alternative.get("checkpoint_share", str(share)).strip("'\""))
    return alternative["checkpointing"] == "none" or own <= share


def _batches(config: Config, typed: Choices, dp_size: int, global_batch: int | None) -> Axis:
    sizes = sorted(
        {whole_number("batch_size", text, 1, _LARGEST_BATCH) for text in typed.get("batch_size", ())}
    )
    if global_batch is None:
        return [{"batch_size": str(size)} for size in sizes or _DEFAULT_BATCHES]
    each = rows_a_rank(global_batch, dp_size)
    sizes = [size for size in sizes or divisors(each) if each % size == 0]
    if not config.trains:
        sizes = [size for size in sizes if size == each]
    if not sizes:
        raise BadInput(f"no batch_size given makes up the {each} sequence(s) a rank of global_batch_size")
    return [{"batch_size": str(size), "grad_accum": str(each // size)} for size in sizes]


def takes_degrees(name: str, trains: bool) -> bool:
    """False only if it certainly does not. A user's own file may have any strategy."""
    return name not in STRATEGIES or STRATEGIES[name].takes_degrees or (name == "none" and not trains)


def _strategies(config: Config, typed: Choices, world_size: int, node_size: int, mesh: Degrees) -> Axis:
    # A group smaller than a node would leave fast links idle and send more over the network.
    unit = node_size if world_size > node_size else 1
    shapes = [n for n in divisors(world_size)[1:-1] if world_size // n % math.lcm(unit, math.prod(mesh)) == 0]
    replicas = typed.get("parallel.replicate") or [str(count) for count in shapes]
    if "parallel" in typed:
        names = typed["parallel"]
    elif "parallel.replicate" in typed:
        names = ["hsdp"]
    else:
        names = [config.parallel.name, *(["hsdp"] if config.parallel.name == "fsdp" and replicas else [])]
    if "parallel.replicate" in typed and "hsdp" not in names:
        raise BadInput("parallel.replicate needs parallel=hsdp")
    if mesh != NO_DEGREES:  # if none takes them, the plan says so
        names = [name for name in names if takes_degrees(name, config.trains)] or names
    return [
        {"parallel": name} | shape
        for name in names
        for shape in ([{"parallel.replicate": n} for n in replicas] if name == "hsdp" and replicas else [{}])
    ]
