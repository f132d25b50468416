"""The settings that `tune` chooses among. A key that the user typed keeps the value, or values, typed."""

from distbench.config.command_line import Settings
from distbench.config.compose import sweep_values
from distbench.config.grid import whole_number
from distbench.config.keys import Role
from distbench.config.schema import Config
from distbench.config.strategies import SHARDED
from distbench.errors import BadInput

MOST_VALUES = 64  # of one key
_LARGEST_BATCH = 2**24
_DEFAULT_BATCHES = [2**power for power in range(11)]
Axis = list[Settings]  # alternatives
Choices = dict[str, list[str]]


def take_choices(settings: Settings, config_dir: str | None) -> Choices:
    """Removes the searched keys from `settings`."""
    choices = {
        key.lstrip("+"): sweep_values(key.lstrip("+"), settings.pop(key), config_dir, MOST_VALUES)
        for key in list(settings)
        if key.lstrip("+") in Role.SEARCHED.keys
    }
    if choices.get("batch_size") == ["auto"]:  # which is what the search does anyway
        del choices["batch_size"]
    for key, values in choices.items():
        if not 0 < len(values) <= MOST_VALUES:
            raise BadInput(f"tune takes from 1 to {MOST_VALUES} values of {key}")
    return choices


def find_axes(
    config: Config, typed: Choices, world_size: int, node_size: int, global_batch: int | None
) -> list[Axis]:
    """The first axis is the batch, smallest first. The others start with the likeliest value."""
    strategies = _strategies(config, typed, world_size, node_size)
    shards = world_size > 1 and any(each["parallel"] in SHARDED for each in strategies)
    usual = {
        "checkpointing": ["none", "selective", "full"] if config.trains else [],
        "parallel.reshard_after_forward": ["true", "false"] if shards else [],
        "recipe": ["tuned", "stock"],
    }
    axes = [[{key: text} for text in typed.get(key, values)] for key, values in usual.items()]
    if "model.wrap" in typed:
        axes.append([{"model.wrap": text} for text in typed["model.wrap"]])
    elif shards:
        axes.append([{}, *({"model.wrap": name} for name in ("size", "root") if name != config.model.wrap)])
    return [_batches(config, typed, world_size, global_batch), strategies, *filter(None, axes)]


def _batches(config: Config, typed: Choices, world_size: int, global_batch: int | None) -> Axis:
    sizes = sorted(
        {whole_number("batch_size", text, 1, _LARGEST_BATCH) for text in typed.get("batch_size", ())}
    )
    if global_batch is None:
        return [{"batch_size": str(size)} for size in sizes or _DEFAULT_BATCHES]
    each, left_over = divmod(global_batch, world_size)
    if left_over:
        raise BadInput(f"global_batch_size={global_batch} cannot be split evenly over {world_size} ranks")
    sizes = [size for size in sizes or range(1, each + 1) if each % size == 0]
    if not config.trains:
        sizes = [size for size in sizes if size == each]
    if not sizes:
        raise BadInput(f"no batch_size given makes up the {each} sequence(s) a rank of global_batch_size")
    return [{"batch_size": str(size), "grad_accum": str(each // size)} for size in sizes]


def _strategies(config: Config, typed: Choices, world_size: int, node_size: int) -> Axis:
    # A group smaller than a node would leave fast links idle and send more over the network.
    unit = node_size if world_size > node_size else 1
    shapes = [n for n in range(2, world_size // 2 + 1) if world_size % (n * unit) == 0]
    replicas = typed.get("parallel.replicate") or [str(count) for count in shapes]
    if "parallel" in typed:
        names = typed["parallel"]
    elif "parallel.replicate" in typed:
        names = ["hsdp"]
    else:
        names = [config.parallel.name, *(["hsdp"] if config.parallel.name == "fsdp" and replicas else [])]
    if "parallel.replicate" in typed and "hsdp" not in names:
        raise BadInput("parallel.replicate needs parallel=hsdp")
    return [
        {"parallel": name} | shape
        for name in names
        for shape in ([{"parallel.replicate": n} for n in replicas] if name == "hsdp" and replicas else [{}])
    ]
