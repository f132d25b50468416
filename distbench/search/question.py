"""What `tune` is asked, as read from a command line. Reading it needs no torch."""

from dataclasses import dataclass, field, replace

from distbench.common.units import parse_seconds, parse_size
from distbench.config.command_line import ConfigFiles, Settings
from distbench.config.compose import sweep_values
from distbench.config.grid import take_global_batch, whole_number
from distbench.config.hardware import check_whole_nodes
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.jobs.booking import Slurm
from distbench.jobs.points import compose_points
from distbench.results.meshes import DEGREE_KEYS
from distbench.results.origin import Origin
from distbench.search.own import own_request, own_strategy
from distbench.search.request import Request, read_request
from distbench.search.space import Choices, take_choices, takes_degrees

MOST_WORLD_SIZES = 6  # each is a search of its own
_OBJECTIVES = ("speed", "cost")
# The settings of --from that tune chooses anew.
_CHOSEN_ANEW = (
    *("batch_size", "checkpointing", "checkpoint_share", "recipe", "accuracy", *DEGREE_KEYS),
    *("parallel.replicate", "parallel.reshard_after_forward", "parallel.sequence"),
)


@dataclass(frozen=True)
class Limits:
    memory: int | None
    global_batch: int | None
    budget_s: float
    runs: int


@dataclass(frozen=True)
class Question:
    request: Request
    typed: Choices  # the values given for searched keys
    limits: Limits
    slurm: Slurm | None
    objective: str
    world_sizes: list[int]  # if there are several
    untuned: Config  # what a run with the same keys would be
    own: Request | BadInput | None = None  # what --from names, or why that cannot run with the typed keys
    own_strategy: Settings = field(default_factory=dict)

    def global_batch(self, world_size: int) -> int | None:
        """The one that the user's keys give, unless they leave it open."""
        if self.limits.global_batch:
            return self.limits.global_batch
        config, deciding = self.untuned, ("batch_size", "parallel.tensor", "parallel.context")
        if config.batch_size == "auto" or any(len(self.typed.get(key, ())) > 1 for key in deciding):
            return None
        return config.rows * config.grad_accum * world_size // config.parallel.ranks_a_batch or None


def read_question(
    settings: Settings, files: ConfigFiles, slurm: Slurm | None, origin: Origin | None
) -> Question:
    settings = dict(settings)
    limits = _take_limits(settings)
    if (objective := settings.pop("objective", "speed")) not in _OBJECTIVES:
        raise BadInput(f"objective={objective:.80}: it must be speed or cost")
    automatic = {"batch_size": "auto"} if settings.get("batch_size") == "auto" else {}
    typed = take_choices(settings, files.directory)
    if any(key.startswith("tuned.") for key in settings):
        typed.setdefault("recipe", ["tuned"])
    settings |= automatic | _one_of_each(typed)
    request, sizes = _read_world_sizes(settings, files, origin)
    for share in typed.get("checkpoint_share", ()):  # the search would drop a senseless one in silence
        compose_points([request.settings | {"checkpoint_share": share}], files)
    if sizes and (slurm or request.is_local):
        raise BadInput(
            "several world sizes can only be ranked by their plans, with hardware=NAME and no nodes"
        )
    untuned, own, strategy = request.config, None, {}
    if origin:
        own = own_request(origin, settings, typed, files, sizes or [request.world_size], limits.global_batch)
        untuned = own.config if isinstance(own, Request) and not origin.results else untuned
        strategy = own_strategy(request, settings)
        request = _freed(request, settings, typed, limits, bool(strategy), "nproc" in settings and not slurm)
    if request.config.accuracy is not True:
        raise BadInput("tune decides which runs check accuracy; drop that key")
    return Question(request, typed, limits, slurm, objective, sizes, untuned, own, strategy)


def _take_limits(settings: Settings) -> Limits:
    memory = settings.pop("memory_limit", None)
    return Limits(
        memory=parse_size(memory) if memory else None,
        global_batch=take_global_batch(settings),
        budget_s=parse_seconds(settings.pop("budget", "10m")),
        runs=whole_number("max_runs", settings.pop("max_runs", "8"), 2),
    )


def _one_of_each(typed: Choices) -> Settings:
    """Each searched key has one of its values for now, since the rules of the others may depend on it."""
    first = {key: values[-1] for key, values in typed.items() if key != "parallel.replicate"}
    if "parallel" in typed and any(first.get(key, "1") != "1" for key in DEGREE_KEYS):
        first["parallel"] = max(typed["parallel"], key=lambda name: takes_degrees(name, trains=True))
    if "checkpoint_share" in typed:
        first["checkpointing"] = max(typed.get("checkpointing", ["full"]), key=lambda mode: mode != "none")
    return first


def _read_world_sizes(
    settings: Settings, files: ConfigFiles, origin: Origin | None
) -> tuple[Request, list[int]]:
    """The request for the first, and all of them if there are several."""
    text = settings.get("world_size")
    texts = sweep_values("world_size", text, files.directory, MOST_WORLD_SIZES) if text else []
    if len(texts) < 2:
        return read_request(settings, files, origin), []
    if len(texts) > MOST_WORLD_SIZES:
        raise BadInput(f"tune takes at most {MOST_WORLD_SIZES} values of world_size, since each is a search")
    requests = [read_request(settings | {"world_size": text}, files, origin) for text in texts]
    sizes = {each.world_size or 1 for each in requests}
    for size in sizes:  # or it would be refused only after the searches before it
        check_whole_nodes(size, int(requests[0].hardware.get("gpus_per_node", 8)))
    return requests[0], sorted(sizes)


def _freed(
    request: Request, typed: Settings, listed: Choices, limits: Limits, to_fsdp: bool, measures_here: bool
) -> Request:
    """Keeps the workload of what --from names, and frees the settings that are searched."""
    anew = {*_CHOSEN_ANEW, *(["grad_accum"] if limits.global_batch else [])}
    if "compile" in listed:
        anew |= {key for key in request.settings if key.startswith("compile.")}
    if request.origin and not request.origin.results:  # what held a job back may be just what it should drop
        anew |= {"parallel.cpu_offload", "parallel.sync_micro_steps", "tuned.others", "tuned.fused_optimizer"}
        if request.config.model.wrap in ("size", "root"):
            anew |= {"model.wrap", "model.wrap_min_parameters"}
    anew -= typed.keys()
    if any(key.startswith("tuned.") for key in request.settings.keys() - anew):
        anew -= {"recipe"}
    settings = {key: text for key, text in request.settings.items() if key not in anew}
    if "parallel" not in typed and (to_fsdp or settings["parallel"] == "hsdp"):
        settings["parallel"] = "fsdp"  # which searches each shape of hsdp too
        if to_fsdp and "precision" not in typed and settings["precision"] == "amp":
            settings["precision"] = "bf16"  # what the same line of the file means under FSDP
    hardware = request.hardware
    if measures_here and "hardware" not in typed:  # the run's GPUs would mean that nothing is measured
        hardware = {key: value for key, value in hardware.items() if f"hardware.{key}" in typed}
    [point] = compose_points([settings], request.files)
    return replace(request, settings=settings, config=point.config, hardware=hardware)
