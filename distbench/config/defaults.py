"""Has Hydra follow the `defaults` lists, and returns what the files on the way hold.

Hydra's own `compose` reads nothing but UTF-8, and merges the files so that none can be told apart afterwards.
"""

import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from distbench.config.limits import MAX_INCLUDED_FILES
from distbench.config.yaml_files import choices, conf_dir, find_file, read_yaml, search_path, yaml_errors
from distbench.errors import BadInput

HYDRA_SETTINGS = (
    "distbench takes no settings of Hydra itself; use output_dir, `distbench sweep` or `distbench submit`"
)
_READS_OF_A_FILE = 2  # by Hydra: for its header, and for its defaults


@dataclass(frozen=True)
class Layer:
    path: Path
    group: str  # the folder that it lies in; "" for a primary file
    is_users: bool
    values: dict[str, Any]  # under the file's package, as they stand in the whole config. Never changed


@dataclass(frozen=True)
class _File:
    path: Path
    is_users: bool
    header: dict[str, str | None]
    defaults: Any
    values: dict[str, Any]


def read_layers(config_name: str, selections: list[Override], config_dir: str | None) -> list[Layer]:
    """The files that the primary one and the selections lead to, in the order in which they are merged."""
    source = _Source(config_dir)
    version.setbase("1.3")
    try:
        with warnings.catch_warnings(action="ignore"):  # Hydra's advice on the order of a defaults list
            listed = create_defaults_list(_Repository(source), config_name, selections, False, False)
    except HydraException as error:
        problem = str(error).partition("Config search path")[0].partition("Available options")[0]
        raise BadInput(" ".join(problem.split())) from None
    layers = []
    for entry in listed.defaults:
        name, package = str(entry.config_path), (entry.package or "").split(".")
        file = source.files[name]
        values = reduce(lambda inner, key: {key: inner}, filter(None, reversed(package)), file.values)
        layers.append(Layer(file.path, name.rpartition("/")[0], file.is_users, values))
    return layers


class _Repository(ConfigRepository):
    def __init__(self, source: ConfigSource) -> None:
        self.sources = [source]


class _Source(ConfigSource):
    """conf/ and the user's folder as one. It opens a file only when Hydra asks for it."""

    def __init__(self, config_dir: str | None) -> None:
        super().__init__("distbench", "distbench://")
        self.files: dict[str, _File] = {}
        self._config_dir = config_dir
        self._reads: Counter[Path] = Counter()

    @staticmethod
    def scheme() -> str:
        return "distbench"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((root / config_path).is_dir() for root in search_path(self._config_dir))

    def is_config(self, config_path: str) -> bool:
        return config_path in self.files or find_file(config_path, self._config_dir) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path not in self.files:
            path = find_file(config_path, self._config_dir)
            assert path is not None
            is_built_in = path == conf_dir() / config_path.rpartition("/")[0] / path.name
            self.files[config_path] = _built_in(path) if is_built_in else _load(path, is_users=True)
        file = self.files[config_path]
        self._reads[file.path] += 1
        if self._reads.total() > _READS_OF_A_FILE * MAX_INCLUDED_FILES:
            [(most_read, _)] = self._reads.most_common(1)
            raise BadInput(
                f"the defaults of {most_read} lead back to it, or to more than {MAX_INCLUDED_FILES} files"
            )
        config = OmegaConf.create({"defaults": file.defaults})
        return ConfigResult(self.provider, self.full_path(), config, dict(file.header))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return choices(config_path, self._config_dir)


@cache
def _built_in(path: Path) -> _File:
    return _load(path, is_users=False)


def _load(path: Path, is_users: bool) -> _File:
    text = read_yaml(path)
    with yaml_errors(path):
        header = ConfigSource._get_header_dict(text)
        values: Any = OmegaConf.to_container(OmegaConf.create(text))  # which refuses a key that stands twice
    defaults = values.pop("defaults", None) or []
    of_hydra = [entry for entry in defaults if "hydra/" in str(entry)] if isinstance(defaults, list) else []
    if of_hydra or "hydra" in values:
        raise BadInput(f"{path} has `{of_hydra[0] if of_hydra else 'hydra:'}`, but {HYDRA_SETTINGS}")
    if is_users and path.parent.name == "model" and "name" not in values and not header["package"]:
        # Otherwise a file that extends `llama` would file its results under that name.
        values = {"torchbench": None, **values, "name": path.stem}
    return _File(path, is_users, header, defaults, values)
