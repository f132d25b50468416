"""Tells which trainer's file `--from` names, and reads it."""

import json
import re
from pathlib import Path

import yaml

from distbench.common.textfile import open_text, read_text
from distbench.config.limits import MAX_YAML_CHARACTERS
from distbench.config.yaml_files import read_yaml, yaml_errors
from distbench.errors import BadInput
from distbench.trainers.from_accelerate import NO_DEEPSPEED, read_accelerate
from distbench.trainers.from_trainer import TELLING_KEYS, read_trainer
from distbench.trainers.reading import Reading

_OF_DEEPSPEED = ("zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu")
_SIGNS = re.compile("|".join(("distributed_type", "per_device_train_batch_size", *_OF_DEEPSPEED)))


def is_trainer_file(path: Path) -> bool:
    if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
        return True
    if not path.is_file():
        return False
    with open_text(path) as stream:
        head = stream.read(MAX_YAML_CHARACTERS)
    return "schema_version" not in head and bool(_SIGNS.search(head))


def read_trainer_file(path: Path) -> Reading:
    """Raises BadInput, with the file's name, for whatever in it cannot be used."""
    with yaml_errors(path):
        if path.suffix.lower() == ".json":
            values = json.loads(read_text(path, MAX_YAML_CHARACTERS))
        else:
            values = yaml.safe_load(read_yaml(path))
    keys = values if isinstance(values, dict) else {}
    try:
        if "distributed_type" in keys:
            return read_accelerate(keys)
        if any(key in keys for key in _OF_DEEPSPEED):
            raise BadInput(f"it is DeepSpeed's own config, and {NO_DEEPSPEED}")
        if any(key in keys for key in TELLING_KEYS):
            return read_trainer(keys)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    raise BadInput(
        f"{path} is no accelerate config, since it has no distributed_type; "
        "a YAML file of distbench's own keys goes with --config-dir and --config-name"
    )
