"""The launches that a command stands for: their arguments, their folders, and which are left to do."""

import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from distbench.common.meter import counting
from distbench.common.secrets import redact
from distbench.common.textfile import writing_to
from distbench.config.command_line import ConfigFiles, Settings, as_words
from distbench.config.compose import load_config
from distbench.config.grid import whole_number
from distbench.config.keys import Role, is_among, what_is_measured
from distbench.config.schema import Config
from distbench.config.wandb_settings import forget_run_id
from distbench.errors import BadInput
from distbench.results.record import GOOD_STATUSES, Failure, Result
from distbench.results.store import RESULT_FILE, load_result, make_folder, save_result

MAX_PROCESSES_A_NODE = 1024
_MOST_NAME_CHARACTERS = 100
_DIGEST_CHARACTERS = 10


@dataclass(frozen=True)
class Point:
    config: Config
    arguments: list[str]  # of `-m distbench`
    nproc: int | None  # a node; None until a default is chosen
    nodes: int
    varied: Settings  # how it differs from the other points
    repeat: int = 1

    @property
    def folder(self) -> Path:
        return Path(str(self.config.output_dir)).expanduser()

    @property
    def world_size(self) -> int | None:
        return self.nproc and self.nproc * self.nodes

    @property
    def label(self) -> str:
        return redact(" ".join(as_words(self.varied)) or f"model={self.config.model.name}")

    @property
    def title(self) -> str:
        return self.label + (f" repeat={self.repeat}" if self.repeat > 1 else "")

    def placed(self, folder: Path) -> "Point":
        config = replace(self.config, output_dir=str(folder))
        others = [word for word in self.arguments if not word.lstrip("+").startswith("output_dir=")]
        return replace(self, config=config, arguments=[*others, _text("output_dir", str(folder))])

    def named_for_wandb(self, root: Path) -> "Point":
        """Names the wandb run after the point and its group after `root`, unless the user named them."""
        forget_run_id()
        # The same when a sweep resumes, and another for a folder of the same name elsewhere.
        place = root.resolve()
        group = os.environ.get("WANDB_RUN_GROUP") or f"{place.name[:64]}-{_digest(str(place))[:6]}"
        wandb, name = self.config.wandb, self.title[:128]
        added = {key: text for key, text in (("group", group), ("name", name)) if not getattr(wandb, key)}
        arguments = [*self.arguments, *(_text(f"wandb.{key}", text) for key, text in added.items())]
        wandb = replace(wandb, group=wandb.group or group, name=wandb.name or name)
        return replace(self, config=replace(self.config, wandb=wandb), arguments=arguments)


@dataclass(frozen=True)
class Sweep:
    """What `run`, `sweep` or `submit` is asked to launch. A run is a sweep of one point."""

    points: list[Point]
    files: ConfigFiles
    repeats: int
    retry: bool = False
    dry_run: bool = False

    @property
    def chosen_folder(self) -> Path:
        """Where earlier results may lie. Without an output_dir it is a stand-in, which is never made."""
        return Path(self.points[0].config.output_dir or "outputs/NEW").expanduser()


def _text(key: str, text: str) -> str:
    """An override that is read as exactly this text: neither an interpolation, nor null, nor quoted."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    if text == "null" or text[0] in "'\"":
        text = "'" + text.replace("'", "\\'") + "'"
    return f"{key}={text}"


def compose_points(grid: Sequence[Settings], files: ConfigFiles) -> list[Point]:
    """Composes the config of each point. Refuses the whole grid if one cannot work. Needs no torch."""
    varying = {key for key in set().union(*grid) if len({settings.get(key) for settings in grid}) > 1}
    absolute = files.directory and str(Path(files.directory).expanduser().absolute())
    options = replace(files, directory=absolute).as_options()
    points = []
    for settings in counting("reading points", grid):
        varied = {key: text for key, text in settings.items() if key in varying}
        overrides = as_words({key: text for key, text in settings.items() if key not in Role.LAUNCH.keys})
        nproc = (
            whole_number("nproc", settings["nproc"], 1, MAX_PROCESSES_A_NODE) if "nproc" in settings else None
        )
        nodes = whole_number("nodes", settings.get("nodes", "1"))
        try:
            config = load_config(overrides, files.directory, files.name)
        except BadInput as error:
            raise refusal(varied, error) from None
        points.append(Point(config, [*options, *overrides], nproc, nodes, varied))
    return points


def fewest_ranks(config: Config) -> int:
    """That the degrees need, with the two replicas that hsdp has on one node. 1 without degrees."""
    parallel = config.parallel
    replicas = parallel.replicate or (2 if parallel.traits.takes_replicate else 1)
    return replicas * math.prod(parallel.degrees.values()) if parallel.degrees else 1


def refusal(varied: Settings, problem: object) -> BadInput:
    return BadInput(f"at {' '.join(as_words(varied))}: {problem}" if varied else str(problem))


def output_folder(config: Config, name: str) -> Path:
    """The folder that the user chose, or a new one under outputs/. It exists and can be written."""
    folder = make_folder(config.output_dir or None, name)
    if not os.access(folder, os.W_OK):
        raise BadInput(f"cannot write to {folder}: Permission denied")
    return folder


def place_points(points: Sequence[Point], root: Path, repeats: int) -> list[Point]:
    """Gives each launch a folder, known by a digest of what is measured, so no other config inherits it."""
    known = {path.name[-_DIGEST_CHARACTERS:]: path.name for path in root.glob("*")}
    distinct = {_identities(point): point for point in points}
    placed = []
    # Repeats come last, so that a sweep that is cut short has every point once.
    for repeat in range(1, repeats + 1):
        for identities, point in distinct.items():
            interim, digest = (_digest(f"{identity} {repeat}") for identity in identities)
            point = replace(point, repeat=repeat)
            stem = re.sub(r"[^A-Za-z0-9_.=,-]", "_", point.title.replace(" ", ","))[:_MOST_NAME_CHARACTERS]
            point = point.placed(root / (known.get(interim) or known.get(digest) or f"{stem}_{digest}"))
            placed.append(point.named_for_wandb(root))
    return placed


def _identities(point: Point) -> tuple[str, ...]:
    """The interim and the lasting text of a point's digest. A change to either orphans users' folders."""
    config = what_is_measured(asdict(point.config))
    # Some releases digested this key even at its older value.
    interim = config | {"parallel": {"find_unused_parameters": False} | config["parallel"]}
    swept_aside = {key: text for key, text in point.varied.items() if is_among(key, Role.BOOKKEEPING.keys)}
    rest = [swept_aside, point.nproc, point.nodes]
    return tuple(json.dumps([form, *rest], sort_keys=True, default=str) for form in (interim, config))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_DIGEST_CHARACTERS]


def stored_result(point: Point) -> Result | None:
    """None if there is none that can be read."""
    with suppress(BadInput):
        return load_result(point.folder / RESULT_FILE)
    return None


def belongs_to_this_job(result: Result) -> bool:
    """A requeued SLURM job keeps its id."""
    job = os.environ.get("SLURM_JOB_ID")
    return bool(job and result.owner and result.owner.slurm_job == job)


def is_due(result: Result | None, retry: bool) -> bool:
    """A killed point never finished, so it runs again. Any other failure is a result."""
    if result is None or result.status == "killed":
        return True
    return retry and result.status not in (*GOOD_STATUSES, "running")


def due_points(points: Sequence[Point], retry: bool) -> list[Point]:
    return [point for point in points if is_due(stored_result(point), retry)]


def set_aside(point: Point, earlier: Result | None) -> None:
    """Keeps an earlier attempt, under a name that no search for results finds."""
    path = point.folder / RESULT_FILE
    if not os.path.lexists(path):
        return
    if earlier and earlier.status == "running":
        earlier.status, earlier.error = "killed", Failure(None, "its job was requeued")
    number = 1
    while (kept := point.folder / f"attempt-{number}.json").exists():
        number += 1
    with writing_to(point.folder):
        if earlier:
            save_result(point.folder, earlier)  # it may say `running` on disk
        path.rename(kept)
