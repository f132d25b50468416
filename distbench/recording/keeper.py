"""The thread that posts a rank's reports and, on rank 0, stores the result. No step waits for it."""

import itertools
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from distbench.common.console import complain
from distbench.errors import BadInput
from distbench.guard.publish import RESCUE_PREFIX, publish
from distbench.recording.exchange import Exchange, Report
from distbench.recording.faults import tell_fault
from distbench.results.record import Failure, Result, Status, WandbRun
from distbench.results.store import RESULT_FILE, claim_folder, save_result, without_secrets
from distbench.views import metrics

FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 30.0  # between two reports
LAST_REPORTS_S = 30.0  # that rank 0 waits for the ranks that are still in their loop
FIRST_REPORTS_S = 3.0  # and for those that have never reported, or after a failure
_POLL_S = 0.5
_BUSY_SHARE = 0.002  # of the time, since this thread takes Python's lock from the training
_CLAIM_S, _FAILING_S, _ENDING_S = 10.0, 10.0, 120.0
_PRESENT, _STORED = "present", "stored"
Ending = tuple[Status, Failure | None]


class Keeper:
    def __init__(
        self,
        exchange: Exchange,
        report: Callable[[], Report],
        compose: Callable[[dict[int, Report]], Result],
        output_dir: str | None,
    ) -> None:
        self._exchange, self._report, self._compose, self._output_dir = exchange, report, compose, output_dir
        self.folder: Path | None = None
        self._ending: Ending | None = None
        self._ended, self._claimed = threading.Event(), threading.Event()
        self._has_job_run = self._has_complained = False
        self._others: dict[int, Report] = {}
        work = self._keep_result if exchange.rank == 0 else self._keep_posting
        self._thread = threading.Thread(
            target=self._attempt, args=[work], name="distbench-record", daemon=True
        )

    def start(self) -> None:
        self._thread.start()
        if self._exchange.rank == 0:
            self._claimed.wait(_CLAIM_S)

    def end(self, status: Status, failure: Failure | None) -> None:
        """Waits for the thread, but only so long."""
        self._ending = self._ending or (status, failure)  # another rank may have failed already
        self._ended.set()
        self._thread.join(_FAILING_S if failure or self._exchange.rank else _ENDING_S)

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except Exception as error:  # a full disk, a store that is gone, or a fault of ours
            if not self._has_complained:
                tell_fault("could not store or send its figures", error)
            self._has_complained = True

    def _until_the_end(self, flush: Callable[[], None], poll: Callable[[], None], poll_s: float) -> None:
        pause_s, due = FIRST_PAUSE_S, 0.0
        while not self._ended.is_set():
            if time.monotonic() >= due:
                before = time.thread_time()
                self._attempt(flush)
                due = time.monotonic() + max(pause_s, min(60, (time.thread_time() - before) / _BUSY_SHARE))
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            self._attempt(poll)
            self._ended.wait(min(poll_s, max(0, due - time.monotonic())))

    def _keep_posting(self) -> None:
        exchange = self._exchange
        self._until_the_end(lambda: exchange.post(self._report()), lambda: None, LONGEST_PAUSE_S)
        assert self._ending
        status, failure = self._ending
        if failure:
            exchange.post_failure(status, failure)
        report = self._report()
        report.is_last = True
        exchange.post(report)
        # The launcher ends all ranks as soon as this one has gone.
        deadline = time.monotonic() + _FAILING_S - 1
        while (
            failure and exchange.has(_PRESENT) and not exchange.has(_STORED) and time.monotonic() < deadline
        ):
            time.sleep(0.05)

    def _keep_result(self) -> None:
        try:
            self.folder = _claim(self._output_dir, self._compose({0: self._report()}))
        finally:
            self._claimed.set()
        self._until_the_end(self._save, self._poll, _POLL_S)
        assert self._ending
        self._attempt(self._await_the_others)
        status, failure = self._ending
        result = self._result()
        result.status, result.error, result.phase = status, failure, None
        self._attempt(save_result, self.folder, result)
        self._attempt(self._exchange.mark, _STORED)
        self._attempt(self._log_to_job, result)
        # A failing job is not held up for a wandb run of distbench's own.
        publish(self.folder, result, quiet=bool(failure), logs=not (self._has_job_run or failure))

    def _poll(self) -> None:
        if self._ending is None and (failure := self._exchange.failure()):
            self._ending = failure
            self._ended.set()

    def _await_the_others(self) -> None:
        exchange, start = self._exchange, time.monotonic()
        assert self._ending
        if self._ending[1]:
            exchange.post_failure(*self._ending)  # type: ignore[arg-type]
        while True:
            self._others = exchange.collect()
            self._ending = exchange.failure() or self._ending
            are_done = all(report.is_last for report in self._others.values())
            limit_s = FIRST_REPORTS_S if are_done or self._ending[1] else LAST_REPORTS_S
            if (
                are_done and len(self._others) == exchange.world_size - 1
            ) or time.monotonic() - start > limit_s:
                return
            time.sleep(0.05)

    def _result(self) -> Result:
        result = self._compose({0: self._report()} | self._others)
        result.config["output_dir"] = str(self.folder)
        return result

    def _save(self) -> None:
        def collect() -> None:
            self._exchange.mark(_PRESENT)
            self._others = self._exchange.collect()

        assert self.folder
        self._attempt(collect)
        result = self._result()
        self._attempt(save_result, self.folder, result)
        self._log_to_job(result)

    def _log_to_job(self, result: Result) -> None:
        """Into the job's own run, whose steps, config and end stay the job's."""
        run = getattr(sys.modules.get("wandb"), "run", None)
        if run is None or result.config["wandb"]["mode"] == "disabled":
            return
        self._has_job_run, shown = True, without_secrets(result)
        if run.disabled:
            return
        if rows := metrics.history(shown):
            run.log(rows[-1], commit=False)
        run.summary.update(metrics.summary(shown))
        if result.status != "running":
            labels = {key: metrics.run_config(shown)[key] for key in ("setup", "settings", "world_size")}
            run.config.update({key: value for key, value in labels.items() if key not in run.config})
            mode = "offline" if run.offline else "online"
            result.wandb = WandbRun(mode, run.id, None if run.offline else run.url, str(Path(run.dir).parent))  # type: ignore[arg-type]
            result.wandb.setup = labels["setup"]


def _claim(output_dir: str | None, result: Result) -> Path:
    """A job that resumes must neither lose its earlier result nor be stopped by it."""
    folder = output_dir
    if output_dir is not None:
        names = (
            Path(output_dir, f"launch-{number}") if number > 1 else Path(output_dir)
            for number in itertools.count(1)
        )
        folder = str(next(each for each in names if not (each.expanduser() / RESULT_FILE).exists()))
        if Path(folder) != Path(output_dir):
            complain(f"{output_dir} has a result already, so this one goes to {folder}")
    try:
        return claim_folder(folder, result).absolute()
    except BadInput as error:
        refuge = tempfile.mkdtemp(prefix=RESCUE_PREFIX)
        complain(f"{error}; the result goes to {refuge} instead")
        return claim_folder(refuge, result)
