"""Finds and reads the YAML files of conf/ and of the user's --config-dir."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import yaml
from omegaconf.errors import OmegaConfBaseException

from distbench.common.textfile import read_text
from distbench.config.limits import MAX_NESTING, MAX_YAML_CHARACTERS, MAX_YAML_VALUES
from distbench.errors import BadInput, first_line

_SUFFIXES = (".yaml", ".yml")


@cache
def conf_dir() -> Path:
    """conf/ lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def search_path(config_dir: str | None) -> list[Path]:
    """conf/, and then the user's folder if there is one."""
    if config_dir is None:
        return [conf_dir()]
    folder = Path(config_dir).expanduser()
    if not folder.is_dir():
        raise BadInput(f"--config-dir {config_dir} is not a folder")
    return [conf_dir()] if folder.resolve() == conf_dir() else [conf_dir(), folder]


def files_of(group: str, config_dir: str | None = None) -> dict[str, Path]:
    """The files of a group by name, none of which is opened. The primary files are the group ""."""
    paths = [path for root in search_path(config_dir) for path in sorted((root / group).glob("*.y*ml"))]
    return {path.stem: path for path in paths if path.suffix in _SUFFIXES and not path.name.startswith(".")}


def choices(group: str, config_dir: str | None = None) -> list[str]:
    return sorted(files_of(group, config_dir))


def find_file(name: str, config_dir: str | None) -> Path | None:
    """The one file that a name such as `model/llama` means."""
    stem = name.removesuffix(".yaml").removesuffix(".yml")
    places = [root / f"{stem}{suffix}" for root in search_path(config_dir) for suffix in _SUFFIXES]
    found = [path for path in places if path.is_file()]
    if len(found) > 1:
        rival = "a built-in file" if found[0] == places[0] else found[0]
        raise BadInput(f"{found[-1]} has the name of {rival}, which would hide it; rename it")
    return found[0] if found else None


def read_yaml(path: Path) -> str:
    """The text of a file that holds keys and values, or nothing, and is small enough to load."""
    text = read_text(path, MAX_YAML_CHARACTERS)
    with yaml_errors(path, "; the file has no-break spaces, which YAML does not take" * ("\xa0" in text)):
        root = yaml.compose(text, yaml.SafeLoader)
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} must hold keys and values")
    # An alias counts each time that it is used, since loading copies it. It may even hold itself.
    level: list[yaml.Node] = [root] if root else []
    values = 0
    for _ in range(MAX_NESTING + 1):
        values += sum(len(node.value) for node in level if isinstance(node, yaml.CollectionNode))
        if values > MAX_YAML_VALUES:
            raise BadInput(f"{path} holds more than the limit of {MAX_YAML_VALUES:,} values")
        level = [child for node in level for child in _children(node)]
    if level:
        raise _too_deep(path)
    return text


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _too_deep(path: Path) -> BadInput:
    return BadInput(f"{path} is nested deeper than the limit of {MAX_NESTING} levels")


@contextmanager
def yaml_errors(path: Path, hint: str = "") -> Iterator[None]:
    """Turns a failure to parse `path` into BadInput, with the line if it is known."""
    try:
        yield
    except RecursionError:
        raise _too_deep(path) from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise BadInput(f"{path}{where}: {problem}{hint}") from None
