"""From a command line to a Config: which value wins, and what an interpolation stands for."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distbench.config.defaults import Layer, read_layers
from distbench.config.limits import leaves
from distbench.config.overrides import GROUPS, split_overrides
from distbench.config.overrides import sweep_values as sweep_values
from distbench.config.rules import parse_config
from distbench.config.schema import DEFAULT_STEPS, Config
from distbench.config.wandb_settings import check_wandb
from distbench.config.yaml_files import choices, find_file
from distbench.config.yaml_files import conf_dir as conf_dir
from distbench.errors import BadInput, first_line, unknown

Values = dict[str, Any]
_SECTIONS = (*GROUPS, "generate", "tuned", "wandb", "model.config")
_OF_THE_MODEL = ("batch_size", "seq_len")
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(hydra\s*:|[\w.]+(?=\s*\}))")


def load_config(
    overrides: Sequence[str] = (), config_dir: str | None = None, config_name: str = "config"
) -> Config:
    """Composes conf/, the user's folder and KEY=VALUE overrides. Raises BadInput if they cannot work.

    Each of these wins over those before it: conf/config.yaml with the files of the model, the strategy and
    the back end, the model's `tiny`, its `run`, the user's other files, and the command line.
    """
    with _worded_errors():
        selections, typed = split_overrides(overrides, config_dir)
        if find_file(config_name, config_dir) is None:
            raise unknown("--config-name", config_name, choices("", config_dir))
        name = re.sub(r"\.ya?ml$", "", config_name)
        base, own = _base_and_own(read_layers(name, list(selections.values()), config_dir))
        if "model" not in base and "model" not in own:
            raise BadInput(f"{name}.yaml chooses no model; begin it with `defaults: [config, _self_]`")
        for group in selections.keys() & own.keys() & set(GROUPS):
            own[group] = {key: value for key, value in own[group].items() if key != "name"}
        _refuse_missing(own, typed)
        composed = _with_typed(_merged(_with_variants(base, own, typed), own), typed)
        values = _resolved(composed)
    config = parse_config(values)
    check_wandb(config.wandb)
    return config


def load_group(group: str, name: str, config_dir: str | None = None) -> Values:
    """One file of a group that is no part of a run's config, with the files that it extends."""
    with _worded_errors():
        if name not in choices(group, config_dir):
            raise unknown(group, name, choices(group, config_dir))
        layers = read_layers(f"{group}/{name}", [], config_dir)
        composed = OmegaConf.create(reduce(_merged, (layer.values for layer in layers)))
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if not isinstance(values.get(group), dict):
        raise BadInput(f"{group}/{name}.yaml must hold keys and values")
    return values[group]


@contextmanager
def _worded_errors() -> Iterator[None]:
    setup_globals()  # registers ${now:...}
    try:
        yield
    except (OmegaConfBaseException, ValueError) as error:
        key = getattr(error, "full_key", None)
        raise BadInput(f"{key}: {first_line(error)}" if key else first_line(error)) from None
    except RecursionError:
        raise BadInput("an interpolation in the config leads back to itself") from None
    except OSError as error:
        raise BadInput(f"cannot read {error.filename!s:.200}: {error.strerror}") from None


def _merged(lower: Values, upper: Values, prefix: str = "") -> Values:
    """Merges as Hydra does, except that a section with no lines below its heading changes nothing."""
    merged = dict(lower)
    for key, value in upper.items():
        if isinstance(value, dict):
            below = merged.get(key)
            merged[key] = _merged(below if isinstance(below, dict) else {}, value, f"{prefix}{key}.")
        elif not (value == MISSING and key in merged) and not (
            value is None and f"{prefix}{key}" in _SECTIONS
        ):
            merged[key] = value
    return merged


def _base_and_own(layers: list[Layer]) -> tuple[Values, Values]:
    """Parts what the user's files set from the rest. The user's file of a model is among the rest."""
    base: Values = {}
    own: Values = {}
    for layer in layers:
        for key, value in layer.values.items():
            if key in GROUPS and not isinstance(value, dict | None):
                advice = f"write `- override {key}: {value}` in its defaults"
                raise BadInput(f"{layer.path} has `{key}: {value}`; {advice}")
            if layer.is_users and not (key in GROUPS and key == layer.group):
                own = _merged(own, {key: value})
            else:
                base = _merged(base, {key: value})
    return base, own


def _refuse_missing(own: Values, typed: Values) -> None:
    """Hydra would let a built-in default fill a `???`."""
    for key, value in leaves(own):
        if value == MISSING and key not in typed:
            raise BadInput(f"{key} is ??? in the config, so give {key}=VALUE")


def _with_variants(base: Values, own: Values, typed: Values) -> Values:
    """`base` with the model's `tiny` and `run` sections applied, where they are asked for."""
    values = _merged(base, own)
    asked = _with_typed(values, {key: value for key, value in typed.items() if "." not in key})
    if asked.get("size") == "tiny":
        if values["model"].get("tiny") is None:
            raise BadInput(f"model={values['model'].get('name')} has no tiny variant; use model.config.*")
        values = _merged(values, {"model": _section(values, "tiny")})
    implied = _section(values, "run")  # a task with its settings, unless another is asked for
    is_chosen = "task" in own or "task" in typed
    if not is_chosen or implied.get("task") in (None, asked.task):
        values = _merged(values, implied)
    return values


def _section(values: Values, name: str) -> Values:
    section = values["model"].get(name) or {}
    if not isinstance(section, dict):
        raise BadInput(f"`{name}` of model={values['model'].get('name')} must hold keys and values")
    return section


def _with_typed(values: Values, typed: Values) -> DictConfig:
    model = {key: value for key, value in values["model"].items() if key not in ("tiny", "run")}
    composed = OmegaConf.create(values | {"model": model})
    for key, value in typed.items():
        OmegaConf.update(composed, key, value, merge=key in _SECTIONS, force_add=True)
    return composed


def _resolved(composed: DictConfig) -> Values:
    """Fills in what null stands for, and only then resolves, so that ${batch_size} is the model's own."""
    written: Any = OmegaConf.to_container(composed)
    for key in _OF_THE_MODEL:
        if written.get(key) is None:
            if written["model"].get(key) is None:
                raise BadInput(
                    f"the file of model={written['model'].get('name')} sets no {key}; add it there"
                )
            composed[key] = written["model"][key]
    if written.get("seq_len") is None and written["model"].get("hub"):
        composed.model.room_for_image = written["model"].get("room_for_image", True)
    if written.get("steps") is None:  # only then may a GPU take more steps without being asked to
        composed.steps, composed.min_seconds = DEFAULT_STEPS, written.get("min_seconds")
    for key, text in leaves(written):
        for reference in _REFERENCE.findall(text) if isinstance(text, str) else ():
            _check_reference(composed, key, text, reference)
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    for key in _OF_THE_MODEL:
        values["model"].pop(key, None)
    return values


def _check_reference(composed: DictConfig, key: str, text: str, reference: str) -> None:
    """Refuses an interpolation that would put `None` or a whole section into a name."""
    if reference.endswith(":"):
        raise BadInput(f"{key}: ${{hydra:...}} is not available; use a key, as in ${{model.name}}")
    # A leading dot means a neighbour, and each further one goes up a level.
    dots = len(reference) - len(reference.lstrip("."))
    path = ".".join([*key.split(".")[:-dots], reference[dots:]]) if dots else reference
    target = OmegaConf.select(composed, path, default=MISSING)
    if target is None:
        raise BadInput(f"{key}: ${{{reference}}} is null, so it cannot be interpolated; set {path}")
    if isinstance(target, DictConfig) and not re.fullmatch(r"\$\{[^{}]*\}", text):
        example = f"{path}.{'name' if 'name' in target else 'KEY'}"
        raise BadInput(f"{key}: ${{{reference}}} is a whole section; use one key, as in ${{{example}}}")
