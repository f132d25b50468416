"""`--from`: a measured run or a trainer's file, and the keys that stand for its settings."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from distbench.common.console import say
from distbench.config.command_line import ConfigFiles, Parser, Settings, as_words, read_settings
from distbench.config.compose import choices, load_config
from distbench.config.keys import is_among, older_values, short_key
from distbench.config.overrides import as_text
from distbench.config.schema import known_keys
from distbench.config.strategies import STRATEGIES
from distbench.errors import BadInput
from distbench.results.launches import find_launches
from distbench.results.meshes import DEGREE_KEYS
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.recorded import is_read
from distbench.results.setups import TENSOR_PLAN, group_launches
from distbench.trainers.files import is_trainer_file, read_trainer_file

TRUST = "model.trust_remote_code"  # only the user can give it, and not a file that someone sent
# The others belong to the finished launch, or follow from other keys.
_NOT_TAKEN = (TRUST, "output_dir", "wandb", "allow_unused_keys", "model.room_for_image")
_RESOLVED = ("min_seconds", "compile.decompose_mm")  # a run works them out, and would do so anew
# What a typed key replaces beside itself, since those keys depend on its value.
_REPLACES = {
    "model": ("model", "size"),
    "model.hub": ("model", "size"),
    "model.wrap": ("model.wrap_min_parameters",),
    "compile": ("compile",),
    "parallel": ("parallel.name", "parallel.replicate"),
    "recipe": ("tuned",),
    "checkpointing": ("checkpoint_share",),
    "steps": ("min_seconds",),
}


@dataclass(frozen=True)
class Origin:
    path: str  # as typed
    results: list[Result]  # the launches of one setup, and only its good ones if it has any. A file has none
    settings: Settings
    world_size: int | None
    nodes: int
    unless_typed: dict[str, str] = field(default_factory=dict)  # refusals, by the key that overrules each

    @property
    def result(self) -> Result:
        return self.results[0]

    @property
    def is_good(self) -> bool:
        return self.result.status in GOOD_STATUSES

    @property
    def devices(self) -> list[str]:
        """Their distinct names."""
        names = self.result.environment.get("devices")
        return sorted({str(name) for name in names}) if isinstance(names, list) else []


def _count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 1


def add_origin_option(parser: Parser, summary: str) -> None:
    what = "an accelerate config, or a run's folder or result.json"
    parser.add_argument("--from", dest="origin", metavar="FILE_OR_RUN", help=f"{what}: {summary}")


def read_origin(path: str | None, files: ConfigFiles) -> Origin | None:
    if path is None:
        return None
    if not path:
        raise BadInput("--from needs a run's folder, its result.json, or an accelerate config")
    if is_trainer_file(Path(path).expanduser()):
        return _from_file(path)
    setups = group_launches(find_launches([path]))
    if len(setups) > 1:
        raise BadInput(f"--from {path} holds runs of {len(setups)} different setups; name the folder of one")
    results = setups[0].good or setups[0].results
    world_size, nodes = (_count(results[0].environment.get(key)) for key in ("world_size", "nodes"))
    try:
        return Origin(path, results, _settings_of(results[0], files), world_size, nodes)
    except (BadInput, KeyError, TypeError) as error:
        raise BadInput(f"--from {path}: its settings cannot be used here: {error}") from None


def _from_file(path: str) -> Origin:
    found = read_trainer_file(Path(path).expanduser())
    ranks = f" on {found.world_size} rank(s) of {found.nodes} node(s)" if found.world_size else ""
    say(f"{path} gives {' '.join(as_words(found.settings))}{ranks}")
    if found.idle:
        say(f"  no effect here: {', '.join(found.idle)}")
    for remark in found.remarks:
        say(f"  note: {remark}")
    return Origin(path, [], found.settings, found.world_size, found.nodes, found.unless_typed)


def with_origin(typed: Settings, origin: Origin | None) -> Settings:
    """The origin's settings, of which the typed keys replace some."""
    if origin is None:
        return typed
    given = {key.lstrip("+"): text for key, text in typed.items()}
    for key in origin.unless_typed.keys() - given.keys():
        raise BadInput(f"{origin.path}: {origin.unless_typed[key]}")
    changed = [key for key, text in given.items() if origin.settings.get(key) != text]
    if not origin.results:  # a file names no model, and its wrap policy is for the one that is typed
        changed = [key for key in changed if key not in ("model", "model.hub")]
    replaced = [other for key in changed for other in _REPLACES.get(key, ())]
    replaced += _beyond(given.get("parallel"), origin.settings)
    kept = {
        key: text for key, text in origin.settings.items() if key not in given and not is_among(key, replaced)
    }
    if "model.hub" in changed and "model" not in given:
        kept["model"] = "hf"
    return kept | typed


def _beyond(strategy: str | None, settings: Settings) -> list[str]:
    """The keys that a typed strategy has no use for."""
    if strategy not in STRATEGIES or strategy == settings.get("parallel"):
        return []
    traits, keys = STRATEGIES[strategy], list[str]()
    if not traits.shards:
        keys += ["parallel.reshard_after_forward", "parallel.cpu_offload"]
        keys += ["model.wrap", "model.wrap_min_parameters"] * (settings.get("model.wrap") == "size")
    return keys if traits.takes_degrees else [*keys, *DEGREE_KEYS, "parallel.sequence"]


def _settings_of(result: Result, files: ConfigFiles) -> Settings:
    """The stored config decides, since the files that the run's command line named may be gone or changed."""
    stored = older_values() | _leaves(result.config)
    if result.recording:
        return _settings_of_job(stored, result)
    name = stored["model.name"]
    settings = {"model": name if name in choices("model", files.directory) else "custom"}
    if settings["model"] == name and stored["size"] == "tiny":
        settings["size"] = "tiny"
    settings |= {"parallel": stored["parallel.name"], "compile": stored["compile.name"]}
    # The rules refuse a model without its source, and a key of one task under another.
    needed = ("task", "model.hub", "model.build", "model.batch", "model.architecture", "model.kind")
    defined = settings["model"] in ("hf", "custom")
    first = {key: as_text(stored[key]) for key in needed if stored[key] and (defined or key == "task")}
    usual = _leaves(asdict(load_config(as_words(settings | first), files.directory, files.name)))
    typed = {word.lstrip("+-").partition("=")[0] for word in result.arguments}
    automatic = {"device": stored["device"], "precision": "bf16" if stored["device"] == "cuda" else "fp32"}
    for key, value in stored.items():
        is_key = key in known_keys() or key.startswith("model.config.")
        chosen = key not in typed and automatic.get(key, ...) == value
        if is_key and value != usual.get(key, ...) and not chosen and not is_among(key, _NOT_TAKEN):
            settings[key] = as_text(value)
    return {key: text for key, text in settings.items() if key in typed or key not in _RESOLVED} | first


def _settings_of_job(stored: dict[str, Any], result: Result) -> Settings:
    """What the recorder has read, and the model as it was named."""
    model = {
        key: text for key, text in read_settings(result.arguments).items() if is_among(key, ("model", "size"))
    }
    if stored["model.hub"]:
        model = {"model": "hf", "model.hub": as_text(stored["model.hub"])} | model
    if "model" not in model:
        raise BadInput('the job does not say which model it is; record it with a key such as "model=llama"')
    read = {key: value for key, value in stored.items() if is_read(key) and not key.startswith("model.")}
    settings = {short_key(key): as_text(value) for key, value in read.items() if value is not None}
    if stored["parallel.replicate"]:
        settings["parallel.replicate"] = str(stored["parallel.replicate"])
    return model | settings


def _leaves(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and key != TENSOR_PLAN and key.count(".") < 2
        flat |= _leaves(value, f"{key}.") if is_section else {key: value}
    return flat
