"""Reads KEY=VALUE words by Hydra's grammar: as choices of files, as values, or as sweeps."""

import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import HydraException

from distbench.config.command_line import read_settings
from distbench.config.defaults import HYDRA_SETTINGS
from distbench.config.keys import Role
from distbench.config.limits import MAX_NESTING
from distbench.config.schema import FOREIGN, known_keys, unknown_key
from distbench.config.yaml_files import choices
from distbench.errors import BadInput, unknown

GROUPS = ("model", "parallel", "compile")
_OF_COMMANDS = ("hardware", "sweep")  # groups that are no part of a run's config
_NO_TEXT = ("null", "true", "false", "inf", "nan")  # to Hydra


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _parse(key: str, text: str) -> Override | None:
    """None if the text is not in Hydra's grammar."""
    depths = accumulate((character in "[{(") - (character in ")}]") for character in text)
    if key.count(".") + max(depths) > MAX_NESTING:
        raise BadInput(f"{key:.80} is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        return _parser().parse_override(f"value={text}")
    except HydraException:
        return None


def _selection(group: str, name: str) -> Override:
    """The choice of a file. Quoted, a name such as `7` stays text."""
    return _parser().parse_override(f"{group}={name!r}")


def split_overrides(
    overrides: Sequence[str], config_dir: str | None
) -> tuple[dict[str, Override], dict[str, Any]]:
    """Parts the choices of YAML files from the values, which need no `+`."""
    selections: dict[str, Override] = {}
    values: dict[str, Any] = {}
    for override in overrides:
        [(typed, text)] = read_settings([override]).items()
        key = typed.lstrip("+")
        names = choices(key, config_dir) if key.isidentifier() and key not in _OF_COMMANDS else []
        is_key = key in known_keys() or key.startswith("model.config.")
        if key == "compile" and text not in names:
            values["compile.name"] = _value(key, text)  # any back end that dynamo knows; checked there
        # A folder such as data/ may have the name of a key. Only the name of a file in it selects that file.
        elif key in GROUPS or text in names or (names and not is_key):
            if (name := str(_value(key, text))) not in names:
                raise unknown(key, name, names)
            selections[key] = _selection(key if key in GROUPS else typed, name)
            values.pop(f"{key}.name", None)
        elif is_key:
            values[key] = _value(key, text)
        elif re.match(r"hydra\b", key):
            raise BadInput(f"{key}: {HYDRA_SETTINGS}")
        else:
            raise unknown_key(key)
    if "compile" in selections and selections["compile"].value() in FOREIGN:
        selections.setdefault("parallel", _selection("parallel", "none"))  # the one strategy that they take
    return selections, values


def _value(key: str, text: str) -> Any:
    # Paths and names hold spaces, brackets and accents, which Hydra's grammar would refuse or reinterpret.
    if key in Role.TEXT.keys and text[0] not in "'\"" and text != "null":
        return text
    parsed = _parse(key, text)
    if parsed is None:
        raise BadInput(f"cannot read the value in {key}={text:.200}; put it in quotes")
    if parsed.is_sweep_override():
        raise BadInput(f"{key}={text} is a sweep: use `distbench sweep`, or write a list as [A,B]")
    return parsed.value()


def sweep_values(key: str, text: str, config_dir: str | None, most: int) -> list[str]:
    """The values that KEY=TEXT stands for, each as load_config reads it. Stops after `most` + 1."""
    parsed = _parse(key, text)
    if parsed is None or not parsed.is_sweep_override():
        return [text]  # one value, a path, or a mistake that load_config will name
    if parsed.is_interval_sweep():
        raise BadInput(f"{key}={text} has no end of values; list them, or use range(START,STOP,STEP)")
    sweep = parsed.value()
    if isinstance(sweep, Glob):
        return sweep.filter(choices(key, config_dir))
    if isinstance(sweep, RangeSweep):
        if not sweep.step:
            raise BadInput(f"{key}={text} has a step of 0")
        if next(islice(sweep.range(), most, None), None) is not None:
            sweep.shuffle = False  # shuffling would list every value first
    values = list(islice(parsed.sweep_string_iterator(), most + 1))
    if key in Role.TEXT.keys:  # these are read as they stand, so Hydra's escapes must go
        return [value if value[0] in "'\"" else re.sub(r"\\(.)", r"\1", value) for value in values]
    return values


def as_text(value: Any) -> str:
    """As a command line has it, so that text stays text."""
    if isinstance(value, list):
        return f"[{','.join(as_text(each) for each in value)}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_text(each)}" for name, each in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and value.lower() not in _NO_TEXT:
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return "'" + re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + found[2].replace("'", "\\'"), text) + "'"
