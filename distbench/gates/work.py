"""Whether two setups did the same work, by their configs, their digests and what their models held."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from typing import Any

import yaml

from distbench.config.keys import Role, is_among, short_key
from distbench.config.live_keys import LOOP_LEVERS
from distbench.config.schema import Config
from distbench.gates.findings import NOT_COMPARABLE, Finding
from distbench.results.meshes import describe_mesh, has_degrees
from distbench.results.record import Result
from distbench.results.recorded import is_read
from distbench.results.setups import ABSENT, RANK_COUNTS, TENSOR_PLAN, Facts, Setup, flatten

HARDWARE = ("devices", "threads")
_COUNTS = ("parameters", "trainable_parameters", "idle_parameters")
_ARCHITECTURE = (*Role.ARCHITECTURE.keys, "digests.model_source", "digests.hub_config")
_PLATFORM = ("precision", "device", *RANK_COUNTS)
_SHAPE_THE_MESH = (
    "task",
    "model.wrap",
    "parallel",
    "compile.name",
    "recipe",
    "tuned",
    TENSOR_PLAN,
    "seq_len",
)
_HUB = ("model.hub", "model.revision")
# What a run finds and nobody sets: what it is called, and the keys that it follows from.
FOUND = {
    "digests.data": ("the text of the data file", ("data",)),
    "digests.examples": ("the records of the data file", ("data",)),
    "digests.chat_template": ("the chat template", _HUB),
    "digests.tokenizer": ("the tokenizer", _HUB),
    "digests.hub_config": ("the model's config.json", _HUB),
    "digests.end_tokens": ("the model's generation_config.json", _HUB),
    "digests.weights": ("the pretrained weights", _HUB),
    "digests.model_source": ("the model's source", ("model.build", *_HUB)),
    "digests.batch_source": ("the source of model.batch", ("model.batch",)),
    "model.parameters": ("the number of parameters", _ARCHITECTURE),
    "model.trainable_parameters": ("the number of trainable parameters", _ARCHITECTURE),
    "model.idle_parameters": ("the number of parameters that never run", (*_ARCHITECTURE, "task")),
    "levers": ("the levers that act", (*_ARCHITECTURE, *_PLATFORM, *Role.LEVERS.keys)),
    "mesh": ("the mesh", (*_ARCHITECTURE, *RANK_COUNTS, *_SHAPE_THE_MESH)),
    "loss": ("the loss", ()),
}


def may_differ(key: str, across: Sequence[str]) -> bool:
    """Whether `across` names this key, or one that it follows from."""
    causes = FOUND[key][1] if key in FOUND else ()
    return (
        is_among(key, across)
        or any(is_among(cause, across) for cause in causes)
        or any(is_among(name, causes) for name in across)
    )


def differences(base: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    if base == new:
        return {}
    both = {key: (base.get(key, ABSENT), new.get(key, ABSENT)) for key in base | new}
    return {key: values for key, values in both.items() if values[0] != values[1]}


def is_chosen(setup: Setup, key: str) -> bool:
    """Whether a key that the other side lacks asks for something. At its default it changes nothing."""
    if key not in setup.settings:
        return False
    if key.startswith("model.config."):
        return True
    value, default = setup.settings[key], _defaults().get(key, "auto")
    # Of a key that the run resolves, or that this release does not know, only the command line tells.
    return value != default and (default != "auto" or key in setup.typed)


@cache
def _defaults() -> Facts:
    from distbench.config.compose import conf_dir  # Hydra is slow to import, and few comparisons get here

    stored = yaml.safe_load((conf_dir() / "config.yaml").read_text(encoding="utf-8"))
    return flatten(_schema_defaults(Config)) | flatten(stored)


def _schema_defaults(schema: Any) -> dict[str, Any]:
    values = {}
    for entry in fields(schema):
        if is_dataclass(entry.type):
            values[entry.name] = _schema_defaults(entry.type)
        elif entry.default is not MISSING:
            values[entry.name] = entry.default
        elif entry.default_factory is not MISSING:
            values[entry.name] = entry.default_factory()
    return values


def is_job_and_benchmark(base: Setup, new: Setup) -> bool:
    """Whether one side is a recording of a user's own job, and the other is not."""
    return bool(base.results[0].recording) != bool(new.results[0].recording)


def setting_differences(base: Setup, new: Setup) -> dict[str, tuple[Any, Any]]:
    """Beside a benchmark, a recording can speak only of the keys that it has read."""
    found = differences(base.settings, new.settings)
    return (
        {key: pair for key, pair in found.items() if is_read(key)}
        if is_job_and_benchmark(base, new)
        else found
    )


def changed_settings(base: Setup, new: Setup) -> list[str]:
    """The keys for which the two asked for something else."""
    return [
        key
        for key, values in setting_differences(base, new).items()
        if not (key in Role.RESOLVED_LATE.keys and (base.unresolved(key) or new.unresolved(key)))
        and (ABSENT not in values or is_chosen(base, key) or is_chosen(new, key))
    ]


def step_tokens(base: Setup, new: Setup, arm: str) -> set[float | None]:
    """The sizes of that arm's steps, with None for a launch whose tokens are unknown.

    Launches that time more or fewer steps of the same examples differ in their mean, and not in a step.
    """
    results = [result for result in (*base.good, *new.good) if getattr(result, arm)]
    sizes = {getattr(result, arm).tokens_per_step for result in results}
    layout = (Role.STEP_SIZE | Role.STEP_LENGTH | Role.WORKLOAD).keys
    on_examples = all(result.data and result.data.examples for result in results)
    if on_examples and None not in sizes and not changed_facts(base, new):
        resized = any(is_among(key, layout) for key in changed_settings(base, new))
        return sizes if resized else set(sorted(sizes)[:1])
    return sizes


def changed_facts(base: Setup, new: Setup) -> dict[str, tuple[Any, Any]]:
    """The digests and counts of parameters that both sides have, where they differ."""
    changed = {
        key: pair for key, pair in differences(base.digests, new.digests).items() if ABSENT not in pair
    }
    for name in _COUNTS:
        before, after = (sorted(set(setup.values(partial(_count, name)))) for setup in (base, new))
        if before and after and before != after:
            old, now = (" or ".join(f"{count:,}" for count in side) for side in (before, after))
            changed[f"model.{name}"] = old, now
    return changed


def _count(name: str, result: Result) -> int | None:
    return getattr(result.model, name)


def other_work(base: Setup, new: Setup, across: Sequence[str]) -> list[str]:
    """The keys whose difference means that the two did not do the same work, without their consequences."""
    excused = (*Role.HARMLESS.keys, *across)
    keys = [key for key in changed_settings(base, new) if not is_among(key, excused)]
    for key in changed_facts(base, new):
        if not may_differ(key, [*across, *keys]):
            keys.append(key)
    return keys


def other_hardware(base: Setup, new: Setup, across: Sequence[str]) -> list[str]:
    """The keys whose difference means that times say nothing about the software."""
    changed = differences(base.environment, new.environment)
    return [key for key in HARDWARE if key in changed and key not in across]


def why_not_comparable(keys: Sequence[str]) -> str:
    what = " and ".join(FOUND[key][0] if key in FOUND else key for key in keys)
    return f"they differ in {what}; to judge them all the same, add --across {','.join(map(short_key, keys))}"


def judge_work(base: Setup, new: Setup, across: Sequence[str]) -> Iterator[Finding]:
    """What differs although no config shows it, and what could not be told."""
    keys = other_work(base, new, across)
    for key, values in changed_facts(base, new).items():
        note = why_not_comparable(keys) if keys else None
        yield Finding("work", key, NOT_COMPARABLE, *values, note=note, gates=bool(keys))
    if not base.good or not new.good:
        return
    lacks_digests = bool(base.digests) != bool(new.digests) and not is_job_and_benchmark(base, new)
    if lacks_digests and not changed_settings(base, new):
        side = "NEW" if base.digests else "BASE"
        note = f"{side} has none, so its data and its model's files are taken to be the same"
        counts = len(base.digests), len(new.digests)
        yield Finding("work", "digests", NOT_COMPARABLE, *counts, note=note, gates=False)
    yield from _commits(base, new)
    yield from _levers(base, new, across)
    yield from _meshes(base, new, [*across, *keys])


def _meshes(base: Setup, new: Setup, across: Sequence[str]) -> Iterator[Finding]:
    """The live meshes. Under one config they differ if, say, an upgrade has cost the loss its parallelism."""
    before, after = (
        " or ".join(sorted({describe_mesh(r.sharding) for r in setup.good if r.sharding and r.sharding.axes}))
        for setup in (base, new)
    )
    if before and after and before != after and any(has_degrees(setup.settings) for setup in (base, new)):
        gates = not may_differ("mesh", across)
        note = "the same keys gave another mesh; to accept that, add --across mesh" if gates else None
        yield Finding("work", "mesh", NOT_COMPARABLE, before, after, note=note, gates=gates)


def _commits(base: Setup, new: Setup) -> Iterator[Finding]:
    """Most commits change only a model's card, so the digests say whether one changed the work."""
    before, after = (
        sorted({r.model.revision for r in setup.good if r.model.revision}) for setup in (base, new)
    )
    if before and after and before != after:
        old, now = (" or ".join(commit[:7] for commit in side) for side in (before, after))
        note = "the hub's commit differs; the digests tell whether the files that the run reads do"
        yield Finding("work", "commit", NOT_COMPARABLE, old, now, note=note, gates=False)


def _levers(base: Setup, new: Setup, across: Sequence[str]) -> Iterator[Finding]:
    """A lost lever leaves the figures to be judged, since its cost is what the user wants to know."""
    before, after = (set.intersection(*(set(r.levers) for r in setup.good)) for setup in (base, new))
    if is_job_and_benchmark(base, new):  # a recording cannot see what the loop does
        before, after = before - LOOP_LEVERS.keys(), after - LOOP_LEVERS.keys()
    lost, gained = ", ".join(sorted(before - after)), ", ".join(sorted(after - before))
    gates = bool(lost) and not may_differ("levers", across)
    notes = [
        f"{lost} stopped acting" if lost else "",
        f"{gained} began to act" if gained else "",
        "to accept that, add --across levers" if gates else "",
    ]
    if lost or gained:
        note = "; ".join(filter(None, notes))
        yield Finding("work", "levers", NOT_COMPARABLE, len(before), len(after), note=note, gates=gates)
