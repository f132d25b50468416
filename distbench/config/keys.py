"""The roles of keys: how sweeps, gates, reports and `tune` treat each. Most keys need no row.

A key that is added to the schema does need one, with `older`: the value that means what releases without
the key did. Their sweep folders then still resume, and their results still compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property, reduce
from typing import Any


class Role(Flag):
    NONE = 0
    TEXT = auto()  # a path or a name, read as it stands and not by Hydra's grammar
    LAUNCH = auto()  # read by the launcher, and no key of the schema
    BOOKKEEPING = auto()  # changes no figure, so a point that timed out can be retried with a longer timeout
    HARMLESS = auto()  # changes how much is measured or checked, and not the work of a step
    RESOLVED_LATE = auto()  # a run that fails before it has loaded may hold `auto` for it, or nothing
    SEARCHED = auto()  # by `tune`
    WORKLOAD = auto()  # a token of one workload is not a token of another; other keys are ways to do the work
    ARCHITECTURE = auto()  # decides which parameters the model has
    LEVERS = auto()  # decides which levers act, as the architecture, precision, device and ranks also do
    SAME_LOSS = auto()  # changes how a step is computed or checked, and neither its batch nor its weights
    STEP_SIZE = auto()  # changes the number of sequences in a step
    STEP_LENGTH = auto()  # changes their length
    LABEL = auto()  # stands in a setup's label whenever it varies, even if it only follows another key
    SHOWN = auto()  # a report describes each setup by it
    MATRIX = auto()  # divides the columns of a report's accuracy matrix
    AXIS = auto()  # a default axis of the dashboard

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The keys with this role, or with any of these, in the table's order."""
        return tuple(key for key, row in KEYS.items() if row.roles & self)


@dataclass(frozen=True)
class Key:
    roles: Role = Role.NONE
    older: Any = ...  # only an added key has one
    # An added key that switches this one on. A model's file may then set this one and keep its old folders.
    needs: str | None = None


KEYS = {
    "task": Key(Role.WORKLOAD | Role.LEVERS | Role.LABEL | Role.SHOWN | Role.MATRIX),
    "size": Key(Role.WORKLOAD | Role.ARCHITECTURE | Role.LABEL),
    "model.name": Key(Role.WORKLOAD | Role.ARCHITECTURE | Role.AXIS),
    "model.hub": Key(Role.WORKLOAD | Role.ARCHITECTURE | Role.TEXT),
    "model.revision": Key(Role.WORKLOAD | Role.ARCHITECTURE | Role.TEXT, older=None),
    "model.build": Key(Role.WORKLOAD | Role.ARCHITECTURE),
    "model.config": Key(Role.WORKLOAD | Role.ARCHITECTURE),
    "model.architecture": Key(Role.ARCHITECTURE),
    "model.kind": Key(Role.ARCHITECTURE),
    "model.batch": Key(Role.WORKLOAD),
    "model.freeze": Key(Role.WORKLOAD | Role.ARCHITECTURE, older=[]),
    "lora.rank": Key(Role.WORKLOAD | Role.ARCHITECTURE, older=None),
    "lora.alpha": Key(older=None),
    "lora.targets": Key(Role.WORKLOAD | Role.ARCHITECTURE, older=[]),
    "lora.dropout": Key(older=0.0),
    "max_grad_norm": Key(Role.LEVERS, older=None),
    "routing": Key(Role.WORKLOAD | Role.LABEL, older="learned"),
    "model.wrap": Key(Role.LEVERS | Role.SEARCHED),
    # The losses stay the same only while the data-parallel ranks do, which gates/losses.py sees to.
    "parallel": Key(Role.LEVERS | Role.SAME_LOSS | Role.SEARCHED),
    "parallel.name": Key(Role.SHOWN | Role.MATRIX | Role.AXIS),
    "parallel.replicate": Key(Role.SEARCHED),
    "parallel.reshard_after_forward": Key(Role.SEARCHED),
    "parallel.find_unused_parameters": Key(older=False),
    "parallel.tensor": Key(Role.STEP_SIZE | Role.SEARCHED | Role.LABEL | Role.MATRIX, older=1),
    "parallel.context": Key(Role.STEP_SIZE | Role.SEARCHED | Role.LABEL | Role.MATRIX, older=1),
    "parallel.expert": Key(Role.SEARCHED | Role.LABEL | Role.MATRIX, older=1),
    "parallel.sequence": Key(Role.MATRIX, older=True),
    "model.tensor_plan": Key(Role.SAME_LOSS, older={}, needs="parallel.tensor"),
    "compile.name": Key(Role.LEVERS | Role.SHOWN | Role.MATRIX | Role.AXIS),
    "compile.scope": Key(Role.LEVERS | Role.MATRIX),
    "seq_len": Key(Role.WORKLOAD | Role.STEP_LENGTH | Role.LEVERS),
    "compile.dynamic": Key(Role.WORKLOAD | Role.STEP_LENGTH),
    "precision": Key(Role.RESOLVED_LATE | Role.SAME_LOSS | Role.LABEL | Role.SHOWN | Role.MATRIX | Role.AXIS),
    "device": Key(Role.RESOLVED_LATE | Role.SHOWN),
    "batch_size": Key(Role.RESOLVED_LATE | Role.STEP_SIZE | Role.SEARCHED | Role.AXIS | Role.LEVERS),
    "grad_accum": Key(Role.STEP_SIZE | Role.LEVERS),
    "generate.num_return_sequences": Key(Role.STEP_SIZE),
    "generate.max_new_tokens": Key(Role.STEP_LENGTH),
    "data": Key(Role.WORKLOAD | Role.TEXT | Role.LEVERS),
    "packing": Key(Role.STEP_SIZE | Role.LEVERS, older="auto"),
    "attention": Key(Role.SAME_LOSS, older="auto"),
    "checkpointing": Key(Role.LEVERS | Role.SAME_LOSS | Role.SEARCHED),
    "checkpoint_share": Key(Role.LEVERS | Role.SAME_LOSS | Role.SEARCHED, older=1.0),
    "recipe": Key(Role.LEVERS | Role.SAME_LOSS | Role.SEARCHED),
    "tuned": Key(Role.LEVERS | Role.SAME_LOSS),
    # null has always asked for every lever that a release has, and a result names those that acted.
    "tuned.labelled_only": Key(older=None),
    "tuned.padded_head": Key(older=None),
    "tuned.recompute_pointwise": Key(older=None),
    "tuned.optimizer_in_backward": Key(older=None),
    "tuned.keep_gathered": Key(older=None),
    "tuned.direct_collectives": Key(older=None),
    "accuracy": Key(Role.HARMLESS | Role.SAME_LOSS),
    "reference_memory": Key(Role.HARMLESS | Role.SAME_LOSS),
    "seed": Key(Role.HARMLESS),
    "steps": Key(Role.HARMLESS),
    "warmup": Key(Role.HARMLESS),
    "profile": Key(Role.HARMLESS),
    "peak_tflops": Key(Role.HARMLESS, older=None),
    "model.torchbench": Key(Role.HARMLESS),
    "output_dir": Key(Role.BOOKKEEPING | Role.TEXT),
    "timeout": Key(Role.BOOKKEEPING),
    "min_seconds": Key(Role.BOOKKEEPING, older=0),
    "allow_unused_keys": Key(Role.BOOKKEEPING, older=False),
    "diagnose": Key(Role.BOOKKEEPING, older=False),
    "model.room_for_image": Key(Role.BOOKKEEPING, older=False),  # a result has the seq_len that it led to
    "model.max_seq_len": Key(Role.BOOKKEEPING, older=None),  # it only allows a seq_len
    "wandb": Key(Role.BOOKKEEPING),
    "repeats": Key(Role.BOOKKEEPING),
    "wandb.project": Key(Role.TEXT),
    "wandb.entity": Key(Role.TEXT),
    "wandb.group": Key(Role.TEXT),
    "wandb.name": Key(Role.TEXT),
    "world_size": Key(Role.RESOLVED_LATE | Role.STEP_SIZE | Role.LABEL | Role.AXIS),
    "nodes": Key(Role.LAUNCH | Role.RESOLVED_LATE),
    "nproc": Key(Role.LAUNCH),
}


def older_values() -> dict[str, Any]:
    return {key: row.older for key, row in KEYS.items() if row.older is not ...}


def what_is_measured(config: dict[str, Any]) -> dict[str, Any]:
    """A config without bookkeeping, and without the added keys that ask for what older releases did.

    It is the same in every release for the same benchmark, so a sweep names its folders by a digest of it.
    """
    older = older_values()
    as_before = {key for key, value in older.items() if _lookup(config, key, value) == value}
    idle = {key for key in older if KEYS[key].needs in as_before}
    return _without(config, {*Role.BOOKKEEPING.keys, *as_before, *idle})


def _lookup(config: dict[str, Any], key: str, default: Any) -> Any:
    *groups, name = key.split(".")
    return reduce(lambda values, group: values.get(group) or {}, groups, config).get(name, default)


def _without(values: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    kept = {name: value for name, value in values.items() if f"{prefix}{name}" not in keys}
    for name, group in list(kept.items()):
        if group and isinstance(group, dict):
            kept[name] = _without(group, keys, f"{prefix}{name}.")
            if not kept[name]:
                del kept[name]  # a group of added keys goes with the last of them
    return kept


def set_keys(config: dict[str, Any], values: dict[str, Any]) -> None:
    """`values` are by dotted keys."""
    for key, value in values.items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value


def short_key(key: str) -> str:
    return key.removesuffix(".name").removeprefix("versions.").removeprefix("variables.")


def is_among(key: str, names: Sequence[str]) -> bool:
    """Whether `names` has this key. `parallel` stands for parallel.name and every other key below it."""
    return any(name in (key, short_key(key)) or key.startswith(f"{name}.") for name in names)
