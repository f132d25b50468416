"""The labels by which a dashboard tells runs apart, each worked out from one result alone.

A wandb panel groups by one key and has no filter of its own. So a run names its setup in one key, and logs
its figures again under prefixes that only the runs of one panel share. Saved views name those prefixes, so
a later release must give a result the same ones.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from distbench.config.keys import Role, is_among, what_is_measured
from distbench.results.launches import Launch
from distbench.results.meshes import mark_words
from distbench.results.record import Result
from distbench.results.setups import RANK_COUNTS, flatten, group_launches, workload_settings

EVERY_RUN = "compare/all"
_MOST_TYPED_CHARACTERS = 160


@dataclass(frozen=True)
class Labels:
    setup: str  # only repeats share it
    settings: str  # the same in another environment, as after an upgrade
    workload: str  # the three prefixes, each narrower than the last
    contest: str
    environment: str


def labels_of(result: Result) -> Labels:
    [setup] = group_launches([Launch(Path(), result)])
    # Not the setup's own settings, which gain a key in each release that adds one.
    asked = flatten(what_is_measured(result.config)) | {key: setup.settings.get(key) for key in RANK_COUNTS}
    task, ranks = result.config["task"], asked["world_size"]
    workload = f"compare/{_slug(f'{setup.model}-{task}')}-{_digest(workload_settings(asked), result.digests)}"
    torch = setup.environment.get("versions.torch", "unknown")
    typed = _telling_words(result)
    unsaid = [word for word in mark_words(asked) if word not in " ".join(typed).split()]
    name = " ".join([*typed, *unsaid, f"({setup.model} x{ranks}"])
    return Labels(
        setup=f"{name}, torch {torch}, {_digest(asked, result.digests, setup.environment)})",
        settings=f"{name}, {_digest(asked, result.digests)})",
        workload=workload,
        contest=f"{workload}/x{ranks}",
        environment=f"{workload}/x{ranks}/{_slug(f'torch-{torch}')}-{_digest(setup.environment)}",
    )


def run_name(result: Result) -> str:
    """For a run that nobody has named, as llama-train-fsdp-tensor2-inductor-bf16-x8."""
    config = result.config
    mesh = (word.removeprefix("parallel.").removeprefix("routing") for word in mark_words(flatten(config)))
    spread = (config["parallel"]["name"], *(word.replace("=", "") for word in mesh))
    parts = (result.model.name, config["task"], *spread, config["compile"]["name"], config["precision"])
    return "-".join((*parts, f"x{result.environment.get('world_size', 1)}"))


def _telling_words(result: Result) -> list[str]:
    """The swept values, after which a sweep names its runs, or else all that was typed."""
    typed = [word.lstrip("-") for word in result.arguments if "=" in word]
    named = (result.config.get("wandb") or {}).get("name") or ""
    swept = [word for word in typed if f" {word} " in f" {named} "]
    # Repeats of one command are named after the model alone, and the launcher's keys are in no arguments.
    if swept in ([], [f"model={result.model.name}"]) and not re.search(r"\b(nproc|nodes)=", named):
        swept = [word for word in typed if not is_among(word.partition("=")[0], Role.BOOKKEEPING.keys)]
    return [" ".join(swept)[:_MOST_TYPED_CHARACTERS]] if swept else []


def _slug(text: str) -> str:
    """wandb reads a dot in a key as nesting, and a slash as a section."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[-60:]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:8]
