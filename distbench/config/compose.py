"""From a command line to a Config. The only module that knows Hydra."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distbench.common.textfile import read_text
from distbench.config.command_line import read_settings
from distbench.config.keys import Role
from distbench.config.rules import parse_config
from distbench.config.schema import DEFAULT_STEPS, FOREIGN, Config, known_keys, unknown_key
from distbench.errors import BadInput, first_line, unknown

GROUPS = ("model", "parallel", "compile")
MAX_YAML_CHARACTERS = 1_000_000
MAX_YAML_FILES = 1000


def conf_dir() -> Path:
    """conf/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def choices(group: str, *more_dirs: Path) -> list[str]:
    return sorted(path.stem for root in (conf_dir(), *more_dirs) for path in (root / group).glob("*.yaml"))


def load_config(
    overrides: Sequence[str] = (), config_dir: str | None = None, config_name: str = "config"
) -> Config:
    """Composes conf/, the user's folder and KEY=VALUE overrides. Raises BadInput if they cannot work."""
    with _composing(config_dir) as user_dir:
        selections, values = _split(overrides, user_dir)
        composed = _compose_run(selections, user_dir, re.sub(r"\.ya?ml$", "", config_name))
        _apply_size(composed, values.get("size", composed.get("size")))
        implied = composed.model.pop("run", {})  # a task with its settings, unless another is asked for
        if implied.get("task") in (None, values.get("task", implied.get("task"))):
            composed.merge_with(implied)
        for key, value in values.items():
            OmegaConf.update(composed, key, value, merge=key == "model.config", force_add=True)
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    for key in ("batch_size", "seq_len"):
        of_model = plain["model"].pop(key, None)
        if plain.get(key) is None:
            plain[key] = of_model
    if plain.get("steps") is None:  # only then may a GPU take more steps without being asked to
        plain |= {"steps": DEFAULT_STEPS, "min_seconds": plain.get("min_seconds")}
    return parse_config(plain)


def load_group(group: str, name: str, config_dir: str | None = None) -> dict[str, Any]:
    """One file of a group that is no part of a run's config, with the files that it extends."""
    with _composing(config_dir) as user_dir:
        if name not in choices(group, user_dir):
            raise unknown(group, name, choices(group, user_dir))
        composed = _compose(conf_dir(), None, [f"+{group}={name}", f"hydra.searchpath=['file://{user_dir}']"])
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    if not isinstance(values.get(group), dict):
        raise BadInput(f"{group}/{name}.yaml must hold keys and values")
    return values[group]


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _split(overrides: Sequence[str], user_dir: Path) -> tuple[list[str], dict[str, Any]]:
    """Parts the choices of YAML files from the values, which must win over size=tiny and need no `+`."""
    selections: dict[str, str] = {}
    values: dict[str, Any] = {}
    for override in overrides:
        [(key, text)] = read_settings([override]).items()
        key = key.lstrip("+")
        if key == "compile" and text not in choices(key, user_dir):
            values["compile.name"] = _value(key, text)  # any back end that dynamo knows; checked there
        elif key in GROUPS or (key.isidentifier() and (user_dir / key).is_dir()):
            if (name := str(_value(key, text))) not in choices(key, user_dir):
                raise unknown(key, name, choices(key, user_dir))
            selections[key] = f"{key}={name}" if key in GROUPS else override
            values.pop(f"{key}.name", None)
        elif key in known_keys() or key.startswith("model.config."):
            values[key] = _value(key, text)
        else:
            raise unknown_key(key)
    if selections.get("compile", "").removeprefix("compile=") in FOREIGN:
        selections.setdefault("parallel", "parallel=none")  # the one strategy that they can take
    return list(selections.values()), values


def _value(key: str, text: str) -> Any:
    # Paths and names hold spaces, brackets and accents, which Hydra's grammar would refuse or reinterpret.
    if key in Role.TEXT.keys and text[0] not in "'\"" and text != "null":
        return text
    try:
        parsed = _parser().parse_override(f"value={text}")
    except HydraException:
        raise BadInput(f"cannot read the value in {key}={text}; put it in quotes") from None
    if parsed.is_sweep_override():
        raise BadInput(f"{key}={text} is a sweep: use `distbench sweep`, or write a list as [A,B]")
    return parsed.value()


def sweep_values(key: str, text: str, config_dir: str | None, most: int) -> list[str]:
    """The values that KEY=TEXT stands for, each as load_config reads it. Stops after `most` + 1."""
    try:
        parsed = _parser().parse_override(f"value={text}")
    except HydraException:
        return [text]  # a path, or a mistake that load_config will name
    if not parsed.is_sweep_override():
        return [text]
    if parsed.is_interval_sweep():
        raise BadInput(f"{key}={text} has no end of values; list them, or use range(START,STOP,STEP)")
    sweep = parsed.value()
    if isinstance(sweep, Glob):
        return sweep.filter(choices(key, *([Path(config_dir).expanduser()] if config_dir else [])))
    if isinstance(sweep, RangeSweep):
        if not sweep.step:
            raise BadInput(f"{key}={text} has a step of 0")
        if next(islice(sweep.range(), most, None), None) is not None:
            sweep.shuffle = False  # shuffling would list every value first
    values = list(islice(parsed.sweep_string_iterator(), most + 1))
    if key in Role.TEXT.keys:  # these are read as they stand, so Hydra's escapes must go
        return [value if value[0] in "'\"" else re.sub(r"\\(.)", r"\1", value) for value in values]
    return values


def _compose(root: Path, config_name: str | None, overrides: list[str]) -> DictConfig:
    with warnings.catch_warnings(), initialize_config_dir(str(root), version_base="1.3"):
        warnings.simplefilter("ignore")  # Hydra's advice on the order of a defaults list
        return compose(config_name, overrides)


def _compose_run(selections: list[str], user_dir: Path, config_name: str) -> DictConfig:
    primaries = {path.stem: root for root in (conf_dir(), user_dir) for path in root.glob("*.yaml")}
    if config_name not in primaries:
        raise unknown("--config-name", config_name, primaries)
    search = ",".join(f"'file://{root}'" for root in (conf_dir(), user_dir))
    composed = _compose(primaries[config_name], config_name, [*selections, f"hydra.searchpath=[{search}]"])
    OmegaConf.set_struct(composed, False)
    if not isinstance(composed.get("model"), DictConfig):
        raise BadInput(f"{config_name}.yaml chooses no model; begin it with `defaults: [config, _self_]`")
    return composed


def _apply_size(composed: DictConfig, size: object) -> None:
    tiny = composed.model.pop("tiny", None)
    if size == "tiny":
        if tiny is None:
            raise BadInput(f"model={composed.model.get('name')} has no tiny variant; use model.config.*")
        composed.model = OmegaConf.merge(composed.model, tiny)


@contextmanager
def _composing(config_dir: str | None) -> Iterator[Path]:
    """Yields the user's YAML files as plain UTF-8, all that Hydra reads, and words Hydra's errors."""
    with tempfile.TemporaryDirectory(prefix="distbench-conf-") as scratch:
        if config_dir is not None:
            source = Path(config_dir).expanduser()
            if not source.is_dir():
                raise BadInput(f"--config-dir {config_dir} is not a folder")
            patterns = ("*.yaml", "*.yml", "*/*.yaml", "*/*.yml")
            names = [path.relative_to(source) for pattern in patterns for path in source.glob(pattern)]
            found = [name for name in names if not any(part.startswith(".") for part in name.parts)]
            if len(found) > MAX_YAML_FILES:
                raise BadInput(f"--config-dir {config_dir} holds more than {MAX_YAML_FILES} YAML files")
            if source.resolve() != conf_dir():
                for name in found:
                    _copy_yaml(source / name, name.with_suffix(".yaml"), Path(scratch))
        try:
            yield Path(scratch)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise BadInput(first_line(error)) from None


def _copy_yaml(path: Path, relative: Path, scratch: Path) -> None:
    if (conf_dir() / relative).exists():
        raise BadInput(f"{path} has the name of a built-in file, which would hide it; rename it")
    text = read_text(path, MAX_YAML_CHARACTERS)
    try:
        content = yaml.safe_load(text)
        OmegaConf.create(text)  # refuses a key that stands twice
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise yaml_problem(path, error) from None
    if relative.parent.name == "model":
        if not isinstance(content, dict):
            raise BadInput(f"{path} must hold keys and values")
        if "name" not in content and "@package" not in text:
            # Otherwise a file that extends `llama` would file its results under that name.
            text = yaml.safe_dump({"torchbench": None, **content, "name": path.stem}, sort_keys=False)
    target = scratch / relative
    os.makedirs(target.parent, exist_ok=True)
    target.write_text(text, encoding="utf-8")


def yaml_problem(path: Path, error: Exception) -> BadInput:
    mark = getattr(error, "problem_mark", None)
    where = f" line {mark.line + 1}" if mark else ""
    return BadInput(f"{path}{where}: {getattr(error, 'problem', None) or first_line(error)}")
