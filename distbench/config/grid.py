"""From sweep overrides and named sweeps to the list of settings that they stand for."""

import itertools
import math
from pathlib import Path

import yaml

from distbench.common.textfile import read_text
from distbench.config.command_line import Settings
from distbench.config.compose import MAX_YAML_CHARACTERS, conf_dir, sweep_values, yaml_problem
from distbench.errors import BadInput, unknown

MAX_POINTS = 10_000


def whole_number(key: str, text: str, least: int = 1, most: int = MAX_POINTS) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
        raise BadInput(f"{key}={text}: it must be a whole number from {least} to {most:,}")
    return int(text)


def take_repeats(settings: Settings) -> int:
    return whole_number("repeats", settings.pop("repeats", "1"))


def expand(settings: Settings, config_dir: str | None, repeats: int) -> list[Settings]:
    """Every combination. The command line's keys replace those of the named sweep that `sweep` chooses."""
    typed = {key: text for key, text in settings.items() if key.lstrip("+") != "sweep"}
    name = settings.get("sweep") or settings.get("+sweep")
    grids = [
        {key: _values(key, text, config_dir) for key, text in (named | typed).items()}
        for named in (_named_sweep(name, config_dir) if name else [{}])
    ]
    if repeats * sum(math.prod(map(len, grid.values())) for grid in grids) > MAX_POINTS:
        raise BadInput(f"the sweep has more than the limit of {MAX_POINTS:,} points; split it")
    return [
        dict(zip(grid, chosen, strict=True)) for grid in grids for chosen in itertools.product(*grid.values())
    ]


def _values(key: str, text: str, config_dir: str | None) -> list[str]:
    values = [text] if key == "output_dir" else sweep_values(key.lstrip("+"), text, config_dir, MAX_POINTS)
    if not values:
        raise BadInput(f"{key}={text} has no values")
    return values


def named_sweeps(config_dir: str | None = None) -> dict[str, Path]:
    roots = [conf_dir(), *([Path(config_dir).expanduser()] if config_dir else [])]
    return {path.stem: path for root in roots for path in sorted(root.glob("sweep/*.y*ml"))}


def _named_sweep(name: str, config_dir: str | None) -> list[Settings]:
    files = named_sweeps(config_dir)
    if name not in files:
        raise unknown("sweep", name, files)
    try:
        # Every value stays text, since YAML would read 1:30 as 90 and `no` as false.
        content = yaml.load(read_text(files[name], MAX_YAML_CHARACTERS), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise yaml_problem(files[name], error) from None
    grids = content.get("grids") if isinstance(content, dict) and len(content) == 1 else None
    if not (grids and isinstance(grids, list) and all(isinstance(grid, dict) for grid in grids)):
        raise BadInput(f"{files[name]} must hold only `grids:`, a list such as `- parallel: fsdp,ddp`")
    for key, text in (item for grid in grids for item in grid.items()):
        if not isinstance(text, str) or not text:
            raise BadInput(
                f'{files[name]}: write {key} as on a command line: A,B to sweep, "[A,B]" for a list'
            )
    return grids
