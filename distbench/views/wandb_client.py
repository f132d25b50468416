"""The process that holds wandb's client. tracking.py starts it, limits its time, and reads its reply.

It knows a run only by its result.json, so it needs nothing from a rank. One line on its standard input
tells it that the run has ended.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from distbench.common.processes import descendants, ending_signals, kill
from distbench.common.secrets import redact
from distbench.config.wandb_settings import MAX_GROUP_CHARACTERS, MAX_TAG_CHARACTERS
from distbench.errors import BadInput, first_line
from distbench.results.owner import local_process
from distbench.results.record import GOOD_STATUSES, Failure, Result, WandbRun
from distbench.results.store import RESULT_FILE, load_result, read_as_stored, save_result, without_secrets
from distbench.views import metrics
from distbench.views.tracking import MOST_TRACE_SECONDS, NOT_LOGGED_IN, REPLY, Ending, Upload, traces_of
from distbench.views.wandb_labels import labels_of, run_name

if TYPE_CHECKING:
    from wandb import Run

_INIT_TIMEOUT_S = 6  # the client tries about three times
_FINISH_TIMEOUT_S = 15
_POLL_S = 2.0
_POLLING_SHARE = 0.005  # of one core, however large the record of many ranks grows
_SYSTEM_SAMPLE_S = 5.0
_VERDICT_WAIT_S = 10


@dataclass
class _Sent:
    """A wandb run, and how much of the result it has."""

    run: "Run"
    mode: Literal["online", "offline"]
    why_offline: str | None
    phase: str | None = None
    steps: int = 0
    traces: bool = False


def log(upload: Upload) -> WandbRun:
    path = Path(upload.path)
    result = without_secrets(load_result(path))  # an earlier release removed fewer
    variable_tags = os.environ.pop("WANDB_TAGS", "").split(",")
    import wandb

    logged_in = upload.mode != "offline" and wandb.login(prompt=False, verify=False)
    if upload.mode == "online" and not logged_in:
        return WandbRun("failed", message=NOT_LOGGED_IN)
    reason = NOT_LOGGED_IN if upload.mode != "offline" and not logged_in else None
    mode: Literal["online", "offline"] = "online" if logged_in else "offline"
    try:
        sent = _Sent(_start(upload, result, mode, variable_tags), mode, reason)
    except Exception as error:
        if not (upload.live and logged_in):
            raise
        # Behind a firewall the run thus keeps its system metrics, and its end waits for no server.
        reason = f"logging online failed: {redact(first_line(error))}"
        sent = _Sent(_start(upload, result, "offline", variable_tags), "offline", reason)
    ending = _follow(sent, path) if upload.live else _read_ending()
    if ending is None:
        result, ending = _as_orphan(path), Ending(hurry=True)
    elif ending.refusal:
        result.status, result.error = "model_fail_to_load", Failure(None, ending.refusal)
    elif upload.live:
        result = load_result(path)
    return _finish(sent, result, path.parent, ending.hurry)


def _start(upload: Upload, result: Result, mode: Literal["online", "offline"], tags: list[str]) -> "Run":
    import wandb

    options = result.config["wandb"]
    rank_0 = local_process(result.owner) if upload.live and result.owner else None
    # Labels are cut to wandb's limits. They may be from a release that checked none, or may have grown as a
    # secret was taken out. The id comes from the environment, the only place that counts under an agent.
    run = wandb.init(
        mode=mode,
        dir=Path(upload.path).resolve().parent,
        project=upload.project or options["project"] or os.environ.get("WANDB_PROJECT") or "distbench",
        entity=upload.entity or options["entity"],
        group=options["group"] and options["group"][:MAX_GROUP_CHARACTERS],
        name=_name(result),
        tags=[tag[:MAX_TAG_CHARACTERS] for tag in options["tags"] or tags if tag] or None,
        job_type=os.environ.get("WANDB_JOB_TYPE") or result.config["task"],
        config=metrics.run_config(result),
        settings=wandb.Settings(
            init_timeout=_INIT_TIMEOUT_S,
            finish_timeout=_FINISH_TIMEOUT_S + MOST_TRACE_SECONDS * bool(result.config.get("profile")),
            finish_timeout_raises=True,
            x_disable_stats=not upload.live,  # afterwards they would not describe the benchmark
            x_stats_pid=rank_0.pid if rank_0 else os.getpid(),
            x_stats_sampling_interval=_SYSTEM_SAMPLE_S,
            # No other host than wandb's is asked anything. By default this is a cloud's metadata address.
            x_stats_coreweave_metadata_base_url=wandb.setup().settings.base_url,
            x_disable_meta=True,  # it would describe this process
            console="off",
            disable_git=True,
            save_code=False,
        ),
    )
    run.define_metric("compare/*", hidden=True)  # or wandb would draw a panel of its own for each
    return run


def _name(result: Result) -> str:
    return result.config["wandb"]["name"] or os.environ.get("WANDB_NAME") or run_name(result)


def _follow(sent: _Sent, path: Path) -> Ending | None:
    """Sends the phase and the steps as they are stored. Returns once the run has ended."""
    pause_s, seen = 0.0, None
    while not select.select([sys.stdin], [], [], pause_s)[0]:
        before_s = time.process_time()
        with suppress(OSError, BadInput):  # the disk may be slow or full, or a refusal has removed the record
            stat = path.stat()
            if seen != (seen := (stat.st_mtime_ns, stat.st_size)):
                _update(sent, read_as_stored(path), path.parent)
        pause_s = max(_POLL_S, (time.process_time() - before_s) / _POLLING_SHARE)
    return _read_ending()


def _read_ending() -> Ending | None:
    """None if the parent has died."""
    line = sys.stdin.readline()
    return Ending(**json.loads(line)) if line else None


def _update(sent: _Sent, result: Result, folder: Path, hurry: bool = False) -> None:
    run, phase = sent.run, (result.phase or "starting") if result.status == "running" else "ended"
    if phase != sent.phase:  # loading resolves the config
        run.config.update(metrics.run_config(result), allow_val_change=True)
        if run.name != _name(result):
            run.name = _name(result)
    rows = metrics.history(result)
    for step in range(sent.steps, len(rows)):
        run.log(rows[step], step=step, commit=True)
    if (phase, len(rows)) != (sent.phase, sent.steps):
        run.summary.update({"status": result.status, "phase": phase, "steps_timed": len(rows)})
    sent.phase, sent.steps = phase, len(rows)
    # While the check runs, so that the end need not wait for them.
    if not (sent.traces or hurry) and (traces := traces_of(result, folder)):
        sent.traces = True
        for trace in traces:
            with suppress(OSError):  # a copy, since wandb would link it, and offline runs get moved
                run.save(shutil.copy(trace, run.dir), base_path=run.dir, policy="now", glob=False)


def _as_orphan(path: Path) -> Result:
    """The result of a run whose watchdog was killed. If rank 0 lives to give the verdict, it also logs it."""
    signal.alarm(_VERDICT_WAIT_S + 2 * _FINISH_TIMEOUT_S)  # nobody else limits this process now
    signal.signal(signal.SIGALRM, lambda *_: _vanish())
    while (result := load_result(path)).status == "running":
        time.sleep(0.2)
    if read_as_stored(path).status != "running":
        _vanish()
    return result


def _vanish() -> NoReturn:
    kill(descendants())
    os._exit(1)


def _finish(sent: _Sent, result: Result, folder: Path, hurry: bool) -> WandbRun:
    import wandb

    run = sent.run
    _update(sent, result, folder, hurry)
    if rows := metrics.rank_rows(result):
        run.summary["ranks"] = wandb.Table(columns=list(metrics.RANK_COLUMNS), data=rows)
    run.summary.update(metrics.summary(result))
    url = run.url if sent.mode == "online" else None
    logged = WandbRun(sent.mode, run.id, url, str(Path(run.dir).parent), sent.why_offline)
    logged.setup = labels_of(result).setup
    files = Path(run.dir)
    save_result(files, replace(result, wandb=logged))
    run.save(files / RESULT_FILE, base_path=files, policy="now", glob=False)
    run.finish(exit_code=0 if result.status in GOOD_STATUSES else 1)
    # Traces are large, and a script that searches for results must not find each twice.
    for copy in [files / RESULT_FILE, *files.glob("trace-rank*.json")] if sent.mode == "online" else ():
        with suppress(OSError):
            copy.unlink()
    return logged


def main() -> None:
    upload = Upload(**json.loads(sys.argv[1]))
    for number in ending_signals() if upload.live else ():
        signal.signal(number, signal.SIG_IGN)  # SLURM signals every process, and the verdict is yet to come
    if upload.live and sys.platform == "linux":
        # When it wakes, it waits for a free core and takes none from a rank. Its share of time stays whole.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        outcome = log(upload)
    except Exception as error:
        outcome = WandbRun("failed", message=redact(first_line(error)))
    try:
        print(REPLY + json.dumps(asdict(outcome)), flush=True)
    finally:
        if outcome.mode == "failed":
            _vanish()  # or wandb would end the run as a good one, or wait for the server again


if __name__ == "__main__":
    main()
