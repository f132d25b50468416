"""One rank of a guarded run. It tells the watchdog what happens, and exits only when told to.

A rank that failed and left would break its peers' connections, and their errors would bury its own.
"""

import faulthandler
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from distbench.common.console import complain
from distbench.common.processes import descendants, ending_signals, kill, on_ending_signals
from distbench.config.schema import Config
from distbench.errors import EXIT_FAILED, BadInput
from distbench.guard import watchdog
from distbench.guard.activity import Glimpse, Place, glimpse, is_working
from distbench.guard.job import Job, Work, first_record
from distbench.guard.publish import publish
from distbench.guard.wire import Wire, listen
from distbench.results.owner import this_process
from distbench.results.record import Failure
from distbench.results.store import as_json, claim_folder

_JOIN_ALLOWANCE_S = 300
_CONNECT_LIMIT_S = 30
_PARENT_CHECK_S = 2.0
_STDERR = 2


def run_rank(config: Config, arguments: Sequence[str], work: Work) -> NoReturn:
    """Runs `work` and ends the process. Raises only what happens before the watchdog can hear of it."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    across_hosts = world_size > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    faulthandler.enable()  # a crash in native code leaves no other trace
    result = first_record(config, arguments, world_size)
    # Rank 0 starts the record before torch loads, so that even a run that never starts has one.
    job = Job(result, claim_folder(config.output_dir, result) if rank == 0 else Path(), rank)
    lifeline = Lifeline(job, config.timeout)
    if rank == 0:
        address = lifeline.start_watchdog(world_size, across_hosts)
    else:
        signal.alarm(int(config.timeout) + _JOIN_ALLOWANCE_S)  # in case rank 0's host is gone already
    try:
        from distbench.runtime.ranks import join

        # The group must outwait the watchdog, which alone can tell a slow peer from a stuck one.
        ranks = join(config.device, watchdog.patience(config.timeout) + _JOIN_ALLOWANCE_S)
        job.folder, address = ranks.gather((job.folder, address) if rank == 0 else (Path(), (0, "")))[0]
        if rank != 0:
            lifeline.connect(os.environ["MASTER_ADDR"] if across_hosts else "127.0.0.1", *address)
            signal.alarm(0)
        lifeline.computes_on_cpu = ranks.device.type == "cpu"
        work(config, ranks, job)
    except BaseException as error:
        if not lifeline.connected:
            raise
        status, failure = job.explain(error)
        refusal = job.redact(str(error)) if isinstance(error, BadInput) else None
        lifeline.end("failed", status=status, failure=asdict(failure), refusal=refusal)
    lifeline.end("done")


class Lifeline:
    """A rank's connection to the watchdog. Threads serve it, since the main one may be in a collective."""

    def __init__(self, job: Job, timeout_s: float) -> None:
        self.connected = False
        self.computes_on_cpu = False
        self._job, self._timeout_s = job, timeout_s
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._torchrun = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._stopped = False
        self._visited: set[Place] = set()
        self._last_milestone = ("", 0.0)

    def start_watchdog(self, world_size: int, across_hosts: bool) -> tuple[int, str]:
        """Returns its port, and the word by which it knows this run's ranks."""
        with listen(across_hosts) as listener:
            address = listener.getsockname()[1], secrets.token_hex(16)
            self._watchdog = watchdog.start(listener, address[1], self._job, world_size, self._timeout_s)
            self.connect("127.0.0.1", *address)
        return address

    def connect(self, host: str, port: int, password: str) -> None:
        try:
            connection = socket.create_connection((host, port), _CONNECT_LIMIT_S)
        except OSError as error:
            raise BadInput(f"rank {self._job.rank} cannot reach rank 0 at {host}:{port}: {error}") from None
        connection.settimeout(None)
        self._wire = Wire(connection)
        leads_session = os.getsid(0) == os.getpid()
        process = asdict(this_process())
        self._wire.send("hello", password=password, rank=self._job.rank, process=process, leads=leads_session)
        # A Python handler would wait for the main thread. The wake-up byte is written at once.
        signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        on_ending_signals(lambda number: None)
        os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._obey, daemon=True).start()
        threading.Thread(target=self._report_signals, args=(signals,), daemon=True).start()
        self._job.on_milestone = self._milestone
        self._job.on_written_view = lambda unit: self._wire.send("written_view", unit=unit)
        faulthandler.enable(connection.fileno())  # the watchdog thus learns of a crash, on any host
        self.connected = True

    def end(self, kind: str, **content: object) -> NoReturn:
        self._wire.send(kind, **content)
        _wait_for_exit()

    def _milestone(self, phase: str) -> None:
        if self._stopped:
            _wait_for_exit()
        self._visited.clear()
        last_phase, last_time = self._last_milestone
        # Not every step, so that the watchdog stays asleep while short steps are timed.
        if phase != last_phase or time.monotonic() - last_time > watchdog.MILESTONE_GAP_S:
            self._last_milestone = phase, time.monotonic()
            self._wire.send("milestone", phase=phase)

    def _obey(self) -> None:
        watchdog_pid = self._watchdog.pid if self._watchdog else None
        before: Glimpse | None = None
        while (message := self._wire.receive()) and message["kind"] != "exit":
            # Out of memory, this may fail. The watchdog then goes on without the answer.
            with suppress(Exception):
                now = glimpse(watchdog_pid)
                if message["kind"] == "stop":
                    self._stopped = True
                    record = as_json(self._job.close()) if self._job.rank == 0 else None
                    stack = "".join(now.stack.format())
                    self._wire.send("stopped", record=record, stack=stack, in_torch=now.in_torch)
                elif before and not message["first"] and self._is_working(before, now):
                    self._wire.send("working")
                self._visited.add(now.place)
                before = now
        try:
            if message is None and not self._stopped:
                self._lose_watchdog()
        finally:
            self._exit(message["code"] if message else EXIT_FAILED)

    def _is_working(self, before: Glimpse, now: Glimpse) -> bool:
        return is_working(before, now, self._visited, self.computes_on_cpu)

    def _lose_watchdog(self) -> None:
        self._stopped = True
        if self._job.rank != 0:
            time.sleep(watchdog.ANSWER_LIMIT_S)  # rank 0 writes the verdict before its peers fall away
            return
        result = self._job.close()
        result.status = "killed"
        result.error = Failure(None, "the run's watchdog process was killed", self._job.phase_name)
        publish(self._job.folder, result)

    def _report_signals(self, signals: socket.socket) -> None:
        signals.settimeout(_PARENT_CHECK_S)
        interrupted = False
        while self._torchrun in (None, os.getppid()):
            try:
                number = signals.recv(1)[0]
            except TimeoutError:
                continue
            if number == signal.SIGINT and interrupted:
                complain("interrupted again")
                os._exit(EXIT_FAILED)
            interrupted |= number == signal.SIGINT
            if number in ending_signals():
                self._wire.send("signalled", message=f"received {signal.Signals(number).name}")
        self._wire.send("signalled", message="torchrun was killed")

    def _disown(self) -> None:
        """A forked child must neither report its signals as the rank's nor keep a dead rank's line open."""
        if self.connected:
            self.connected = False
            signal.set_wakeup_fd(-1)
            faulthandler.enable(_STDERR)
            for number in ending_signals():
                signal.signal(number, signal.SIG_DFL)
            os.close(self._wire.connection.detach())

    def _exit(self, code: int) -> NoReturn:
        try:
            if self._watchdog:
                self._watchdog.wait(watchdog.ANSWER_LIMIT_S)
            kill(descendants())  # compile workers
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)  # tearing a process group down can hang or crash once a peer has gone


def _wait_for_exit() -> NoReturn:
    while True:
        time.sleep(3600)
