"""Sends a finished result to wandb.

The client runs in a child process, after the measuring and after result.json is stored. So it takes
no time from a step, and it can neither hang the job nor cost it the result.
"""

import json
import os
import shlex
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import psutil

from distbench.common.processes import descendants, kill
from distbench.common.secrets import redact
from distbench.errors import first_line
from distbench.results.record import GOOD_STATUSES, Result, WandbRun
from distbench.results.store import load_result
from distbench.views import metrics

_INIT_TIMEOUT_S = 6  # the client tries about three times
_FINISH_TIMEOUT_S = 15
_ONLINE_LIMIT_S = 33
_HURRIED_LIMIT_S = 18  # torchrun and SLURM send SIGKILL 30 s after SIGTERM
_FALLBACK_LIMIT_S = 20
_OFFLINE_LIMIT_S = _ONLINE_LIMIT_S + _FALLBACK_LIMIT_S
_REPLY = "distbench-wandb: "
# The client reads these itself.
_SENT_VARIABLES = ("WANDB_NAME", "WANDB_NOTES", "WANDB_TAGS", "WANDB_RUN_GROUP")


def log_to_wandb(folder: Path, mode: str, hurry: bool = False) -> WandbRun | None:
    """Logs the result stored in `folder`, offline if the server fails. Never raises."""
    if mode == "auto":
        mode = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}.get(
            os.environ.get("WANDB_MODE", ""), "auto"
        )
    if mode == "disabled":
        return None
    # One id for both tries, so that a later `wandb sync` completes a half-sent run and adds no second one.
    run_id = uuid.uuid4().hex[:12]
    online_limit_s = _HURRIED_LIMIT_S if hurry else _ONLINE_LIMIT_S
    run = _in_child(folder, mode, run_id, _OFFLINE_LIMIT_S if mode == "offline" else online_limit_s)
    if run.mode != "failed" or mode == "offline":
        return run
    fallback = _in_child(folder, "offline", run_id, _FALLBACK_LIMIT_S)
    fallback.message = fallback.message or f"logging online failed: {run.message}"
    return fallback


def describe(run: WandbRun) -> str:
    if run.mode == "failed":
        return f"not logged: {run.message}"
    if run.mode == "online":
        return str(run.url)
    reason = f" ({run.message})" if run.message else ""
    return f"offline{reason}; to upload it: wandb sync {shlex.quote(str(run.directory))}"


def _in_child(folder: Path, mode: str, run_id: str, limit_s: float) -> WandbRun:
    # With WANDB_SILENT, looking for a login needs no network.
    environment = {"WANDB_ERROR_REPORTING": "false", **os.environ, "WANDB_SILENT": "true"}
    environment.pop("WANDB_MODE", None)
    labels = {name: environment[name] for name in _SENT_VARIABLES if name in environment}
    environment |= redact({"wandb": {"tags": labels}})["wandb"]["tags"]  # by the rules of a run's own tags
    command = [sys.executable, "-m", __name__, str(folder), mode, run_id]
    try:
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return WandbRun("failed", message=first_line(error))
    try:
        lines = child.communicate(timeout=limit_s)[0].splitlines()
    except subprocess.TimeoutExpired:
        return WandbRun("failed", message=f"no answer within {limit_s} s")
    finally:
        _end_with_descendants(child)
    for line in lines:
        if line.startswith(_REPLY):
            return WandbRun(**json.loads(line.removeprefix(_REPLY)))
    return WandbRun("failed", message=redact(lines[-1])[:300] if lines else f"exit code {child.returncode}")


def _end_with_descendants(child: subprocess.Popen[str]) -> None:
    """Kills the client with the service that it starts, which would go on retrying."""
    if child.poll() is None:
        with suppress(psutil.NoSuchProcess):
            kill(descendants(child.pid))
        child.kill()
        child.wait()


def _log(result: Result, folder: Path, asked: str, run_id: str) -> WandbRun:
    import wandb

    logged_in = asked != "offline" and wandb.login(prompt=False, verify=False)
    mode: Literal["online", "offline"] = "online" if logged_in else "offline"
    options = result.config["wandb"]
    run = wandb.init(
        mode=mode,
        id=run_id,
        dir=folder.resolve(),
        project=options["project"] or os.environ.get("WANDB_PROJECT") or "distbench",
        entity=options["entity"],
        group=options["group"],
        name=options["name"] or os.environ.get("WANDB_NAME") or _default_name(result),
        tags=options["tags"] or None,
        job_type=result.config["task"],
        config=metrics.run_config(result),
        settings=wandb.Settings(
            init_timeout=_INIT_TIMEOUT_S,
            finish_timeout=_FINISH_TIMEOUT_S,
            finish_timeout_raises=True,
            # They would describe this short process, and not the benchmark.
            x_disable_stats=True,
            x_disable_meta=True,
            console="off",
            disable_git=True,
            save_code=False,
        ),
    )
    steps = metrics.history(result)
    for step, row in enumerate(steps):
        run.log(row, step=step)
    if rows := metrics.rank_rows(result):
        run.log(
            {"ranks": wandb.Table(columns=list(metrics.RANK_COLUMNS), data=rows)}, step=max(0, len(steps) - 1)
        )
    run.summary.update(metrics.summary(result))
    reason = "not logged in" if asked != "offline" and not logged_in else None
    logged = WandbRun(mode, run.id, run.url if logged_in else None, str(Path(run.dir).parent), reason)
    run.finish(exit_code=0 if result.status in GOOD_STATUSES else 1)
    return logged


def _default_name(result: Result) -> str:
    config = result.config
    parts = (result.model.name, config["task"], config["parallel"]["name"], config["compile"]["name"])
    return "-".join((*parts, config["precision"], f"x{result.environment.get('world_size', 1)}"))


if __name__ == "__main__":
    run_folder = Path(sys.argv[1])
    try:
        outcome = _log(load_result(run_folder), run_folder, *sys.argv[2:])
    except Exception as error:
        outcome = WandbRun("failed", message=redact(first_line(error)))
    print(_REPLY + json.dumps(asdict(outcome)))
