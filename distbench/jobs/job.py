"""One run from its first record to its last: what phase it is in, and what a failure there means."""

import json
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from distbench.config import Config
from distbench.errors import BadInput, InvalidRun, is_out_of_memory
from distbench.jobs.progress import Progress
from distbench.results.record import Failure, ModelFacts, Result, Status
from distbench.results.secrets import redact
from distbench.results.store import RESULT_FILE, claim_folder, save_result, write_atomically

if TYPE_CHECKING:
    from distbench.runtime.ranks import Ranks

_MOST_MESSAGE_CHARACTERS = 2000


@dataclass
class Job:
    """Every rank has one, and rank 0's is stored."""

    result: Result
    folder: Path
    rank: int
    _progress: Progress
    _phase: str = "starting"
    _on_error: Status = "model_fail_to_load"
    _start: float = field(default_factory=time.monotonic)

    def phase(self, name: str, on_error: Status = "eager_fail_to_run") -> None:
        self._phase, self._on_error = name, on_error
        self._progress.phase(name)
        self.save()

    def step(self, arm: str) -> None:
        """Says that a step of this arm begins."""
        self._on_error = "eager_fail_to_run" if arm == "eager" else "fail_to_run"

    def progress(self, done: int, total: int) -> None:
        self._progress.count(done, total)

    def save(self) -> None:
        self.result.seconds = time.monotonic() - self._start
        if self.rank == 0:
            save_result(self.folder, self.result)


def run_job(
    config: Config, arguments: Sequence[str], ranks: "Ranks", work: Callable[[Config, "Ranks", Job], None]
) -> Job:
    """Runs `work` and stores how it ended. Bad input is raised instead, and leaves no result."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    result = Result(config=asdict(config), model=ModelFacts(config.model.name), started=started)
    result.arguments = list(arguments)
    job = Job(result, _claim(config, result, ranks), ranks.rank, Progress(speaks=ranks.rank == 0))
    try:
        work(config, ranks, job)
    except BadInput:
        if ranks.rank == 0:
            (job.folder / RESULT_FILE).unlink()
            if not any(job.folder.iterdir()):
                job.folder.rmdir()
        raise
    except Exception as error:
        _record_failure(job, error)
    finally:
        job._progress.close()
    job.save()
    return job


def _claim(config: Config, result: Result, ranks: "Ranks") -> Path:
    outcome: Path | BadInput | None = None
    if ranks.rank == 0:
        try:
            outcome = claim_folder(config.output_dir, result)
        except BadInput as error:
            outcome = error
    outcome = ranks.gather(outcome)[0]
    if isinstance(outcome, BadInput):
        raise outcome
    assert outcome is not None
    return outcome


def _record_failure(job: Job, error: Exception) -> None:
    """A rank that fails takes its peers' connections with it, so the earliest failure is the cause."""
    status = (
        "invalid" if isinstance(error, InvalidRun) else "OOM" if is_out_of_memory(error) else job._on_error
    )
    message = str(error) if isinstance(error, InvalidRun) else f"{type(error).__name__}: {error}"
    failure = Failure(
        job.rank, message.strip()[:_MOST_MESSAGE_CHARACTERS], job._phase, traceback.format_exc()
    )
    report = {"time": time.time(), "status": status, "failure": asdict(failure)}
    write_atomically(job.folder / f"failure-rank{job.rank}.json", json.dumps(redact(report)))
    reports = [json.loads(path.read_text()) for path in job.folder.glob("failure-rank*.json")]
    first = min(reports, key=lambda report: report["time"])
    job.result.status, job.result.error = first["status"], Failure(**first["failure"])
