"""Finds the files of `model.hub`, which is a folder or one commit of a repository on the hub.

The cache comes first, since a commit never changes. The hub is asked only which commit a branch stands for,
and for what the cache lacks. A firewall may drop every packet, so the first question has a deadline, and a
hub that has missed it is not asked again.
"""

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import disable_progress_bars

from distbench.config.schema import ModelConfig
from distbench.errors import BadInput, first_line

# A checker, rank 0 and its planner may each wait once, and must stay under 15 s together.
PATIENCE_S = 4.0
PATIENCE_IN_NEED_S = 15.0  # where the cache cannot stand in
CONFIG = "config.json"
_T = TypeVar("_T")

disable_progress_bars()


@dataclass(frozen=True)
class Folder:
    """A model in a local folder. A snapshot answers the same questions for one from the hub."""

    name: str  # as `from_pretrained` takes it
    commit: str | None = None

    def cached(self, file: str) -> Path | None:
        """The file, if it is here already."""
        path = Path(self.name) / file
        return path if path.is_file() else None

    def find(self, file: str, needed: bool = True) -> Path | None:
        """The file, or None if the model has none. One that is not `needed` may also be out of reach."""
        return self.cached(file)

    def has(self, file: str) -> bool:
        """Downloads nothing."""
        return self.cached(file) is not None

    def load(self, loader: Callable[[], _T], needed: bool = True) -> _T:
        """Calls a loader of transformers, which alone knows the files that it needs."""
        return loader()

    def holds_any(self, pattern: str) -> bool:
        return self.commit is None and any(Path(self.name).glob(pattern))

    def get(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise BadInput(f"{self.name} has no {file}")


@dataclass(frozen=True)
class Snapshot(Folder):
    def cached(self, file: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def find(self, file: str, needed: bool = True) -> Path | None:
        if self._knows_of(file) or not self._hub_answers(needed):
            return self.cached(file)
        with self._asking(), suppress(errors.RemoteEntryNotFoundError if needed else OSError):
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.commit))
        return None

    def has(self, file: str) -> bool:
        if self._knows_of(file):
            return super().has(file)
        with self._asking() as api:
            return file in _list_files(api.endpoint, self.name, self.commit)

    def load(self, loader: Callable[[], _T], needed: bool = True) -> _T:
        try:
            with offline():
                return loader()
        except Exception:  # the loaders have no one way to say that a file is missing
            if not self._hub_answers(needed):
                raise
        return loader()

    def header(self, file: str) -> dict[str, tuple[str, list[int]]]:
        """The dtype and shape of each tensor of a safetensors file, of which it reads only the start."""
        with self._asking() as api:
            return _read_header(api.endpoint, self.name, self.commit, file)

    def _knows_of(self, file: str) -> bool:
        """Whether the cache holds the file, or the hub's word that there is none."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit) is not None

    def _hub_answers(self, needed: bool) -> bool:
        link = link_to(self.name)
        return link.answered or link.ask(self.commit, needed, lambda: True) is not None

    @contextmanager
    def _asking(self) -> Iterator[huggingface_hub.HfApi]:
        self._hub_answers(needed=True)
        try:
            yield huggingface_hub.HfApi()
        except Exception as error:  # those of the HTTP client differ between releases of huggingface_hub
            raise _refusal(self.name, self.commit, error) from error


@dataclass
class Link:
    """What this process has learnt of reaching one repository."""

    name: str
    answered: bool = False
    waited_s: float = 0  # the longest patience that was of no use
    trouble: BaseException = field(default_factory=partial(TimeoutError, "this rank does not ask"))
    commits: dict[str | None, str] = field(default_factory=dict)  # by revision

    def ask(self, revision: str | None, needed: bool, then: Callable[[], _T]) -> _T | None:
        """Calls `then` if the hub serves that revision. If not, it raises BadInput if `needed`."""
        patience = PATIENCE_IN_NEED_S if needed else PATIENCE_S

        def request() -> _T:
            # Unlike a download, this makes one attempt, so a refused connection costs no time.
            url = huggingface_hub.hf_hub_url(self.name, CONFIG, revision=revision)
            huggingface_hub.get_hf_file_metadata(url, timeout=patience + 1)
            return then()

        if self.waited_s < patience:
            try:
                answer = _within(patience, request)
            except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError) as error:
                raise _refusal(self.name, revision, error) from error
            except Exception as error:
                self.waited_s, self.trouble = patience, error
            else:
                self.answered = True
                return answer
        if needed:
            raise _refusal(self.name, revision, self.trouble) from self.trouble
        return None

    def commit(self, revision: str | None) -> str:
        """The commit that the revision stands for on the hub, or else the one that the cache knows for it."""
        if revision not in self.commits:
            cached = Snapshot(self.name, revision).cached(CONFIG)
            # A download by the revision's name also tells the cache its commit, for a node without internet.
            download = partial(huggingface_hub.hf_hub_download, self.name, CONFIG, revision=revision)
            self.commits[revision] = Path(self.ask(revision, not cached, download) or str(cached)).parent.name
        return self.commits[revision]

    def close(self) -> None:
        """Leaves this process to the cache."""
        self.answered, self.waited_s = False, float("inf")

    def reopen(self) -> None:
        """For a process that starts another run."""
        if self.waited_s == float("inf"):
            self.waited_s = 0


@cache
def link_to(name: str) -> Link:
    return Link(name)


def is_on_hub(model: ModelConfig) -> bool:
    """False for a folder, and for a model without `model.hub`. Raises BadInput for what is neither."""
    folder = Path(model.hub or "").expanduser()
    if not model.hub or folder.is_dir():
        if model.revision:
            raise BadInput(f"model.revision={model.revision} needs a model.hub that is an id on the hub")
        return False
    if model.hub.startswith((".", "/", "~")) or folder.is_file():
        raise BadInput(f"model.hub={model.hub} is not a folder")
    return True


def hub_id(model: ModelConfig) -> str:
    return str(model.hub).rstrip("/")


def is_commit(revision: str | None) -> bool:
    return bool(revision and re.fullmatch("[0-9a-f]{40}", revision))


def find_files(model: ModelConfig) -> Folder:
    assert model.hub
    if not is_on_hub(model):
        return Folder(str(Path(model.hub).expanduser()))
    name, revision = hub_id(model), model.revision or None
    try:
        huggingface_hub.hf_hub_url(name, CONFIG)
    except errors.HFValidationError as error:
        raise BadInput(f"model.hub={model.hub} is neither a folder nor an id on the hub") from error
    return Snapshot(name, revision if is_commit(revision) else link_to(name).commit(revision))


def cached_files(model: ModelConfig) -> Folder:
    """Asks nobody. A branch stands for the commit that this process has found for it, or else the cache."""
    if not is_on_hub(model):
        return find_files(model)
    name, revision = hub_id(model), model.revision or None
    return Snapshot(name, link_to(name).commits.get(revision, revision))


@contextmanager
def offline() -> Iterator[None]:
    """As HF_HUB_OFFLINE=1. Some loaders of transformers ask the hub in spite of `local_files_only`."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@cache
def _list_files(endpoint: str, name: str, commit: str) -> set[str]:
    info = huggingface_hub.HfApi(endpoint).model_info(name, revision=commit, timeout=PATIENCE_IN_NEED_S)
    return {file.rfilename for file in info.siblings or ()}


@cache  # each point of a sweep is checked against the same files
def _read_header(endpoint: str, name: str, commit: str, file: str) -> dict[str, tuple[str, list[int]]]:
    found = huggingface_hub.HfApi(endpoint).parse_safetensors_file_metadata(name, file, revision=commit)
    return {key: (tensor.dtype, tensor.shape) for key, tensor in found.tensors.items()}


def _within(seconds: float, call: Callable[[], _T]) -> _T:
    """A client's own timeout leaves out the look-up of the name, and starts anew for each address."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # An executor's thread would hold up the exit of the process.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def _refusal(name: str, revision: str | None, error: BaseException) -> BadInput:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return BadInput(f"{name} is gated: ask for access on its page on the hub, and {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInput(f"model.revision={revision} is no branch, tag or commit of {name}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return BadInput(f"{name} lacks a file that a model of transformers has: {_last_part(error)}")
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404):
        return BadInput(
            f"model.hub={name} is no folder, and the hub refuses it with HTTP {status}; "
            f"check the name, and if the model is private, {log_in}"
        )
    command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
    return BadInput(
        f"the cache {constants.HF_HUB_CACHE} lacks files of {name}, and they cannot be fetched here "
        f"({first_line(error, 120)}). On a login node with the same HF_HOME, run `{command}`, "
        "or start the job with `distbench submit`, which fetches just what it needs"
    )


def _last_part(error: errors.HfHubHTTPError) -> str:
    return error.response.request.url.path.rpartition("/")[2]
