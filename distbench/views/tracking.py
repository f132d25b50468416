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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from distbench.common.processes import descendants, kill
from distbench.common.secrets import redact
from distbench.config.wandb_settings import (
    MAX_GROUP_CHARACTERS,
    MAX_TAG_CHARACTERS,
    resolve_mode,
    wandb_variables,
)
from distbench.errors import BadInput, first_line
from distbench.results.record import GOOD_STATUSES, Result, WandbRun
from distbench.results.store import RESULT_FILE, load_result, without_secrets
from distbench.views import metrics

_INIT_TIMEOUT_S = 6  # the client tries about three times
_FINISH_TIMEOUT_S = 15
_ONLINE_LIMIT_S = 33
_HURRIED_LIMIT_S = 18  # torchrun and SLURM send SIGKILL 30 s after SIGTERM
_FALLBACK_LIMIT_S = 20
_OFFLINE_LIMIT_S = _ONLINE_LIMIT_S + _FALLBACK_LIMIT_S
_REPLY = "distbench-wandb: "
NOT_LOGGED_IN = "not logged in"
# The client reads these itself.
_SENT_VARIABLES = ("WANDB_NAME", "WANDB_NOTES", "WANDB_TAGS", "WANDB_RUN_GROUP", "WANDB_JOB_TYPE")


@dataclass(frozen=True)
class Upload:
    path: str  # of a result.json
    mode: str  # `auto` is offline without a login, where `online` fails
    run_id: str
    project: str | None = None  # these win over the result's own
    entity: str | None = None


def new_run_id() -> str:
    return os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]


def log_to_wandb(folder: Path, mode: str, hurry: bool = False) -> WandbRun | None:
    """Logs the result stored in `folder`, offline if the server fails. Never raises."""
    try:
        mode = resolve_mode(mode)
    except BadInput as error:
        return WandbRun("failed", message=str(error))
    if mode == "disabled":
        return None
    # One id for both tries, so that a later `wandb sync` completes a half-sent run and adds no second one.
    upload = Upload(str(folder / RESULT_FILE), "offline" if mode == "offline" else "auto", new_run_id())
    run = send(upload, _HURRIED_LIMIT_S if hurry and mode != "offline" else None)
    if run.mode != "failed" or mode == "offline":
        return run
    fallback = send(replace(upload, mode="offline"), _FALLBACK_LIMIT_S)
    fallback.message = fallback.message or f"logging online failed: {run.message}"
    return fallback


def describe(run: WandbRun) -> str:
    if run.mode == "failed":
        return f"not logged: {run.message}"
    if run.mode == "online":
        return str(run.url)
    reason = f" ({run.message})" if run.message else ""
    return f"offline{reason}; to upload it: wandb sync {shlex.quote(str(run.directory))}"


def _client_environment(upload: Upload) -> dict[str, str]:
    variables = wandb_variables()
    labels = {name: variables[name] for name in _SENT_VARIABLES if name in variables}
    variables |= redact({"wandb": {"tags": labels}})["wandb"]["tags"]  # by the rules of a run's own tags
    # By default the client stages files in the home folder. A compute node may be unable to write there.
    staging = Path(upload.path).resolve().parent / "wandb"
    return {
        **{name: text for name, text in os.environ.items() if not name.startswith("WANDB_")},
        "WANDB_ERROR_REPORTING": "false",
        **variables,
        "WANDB_RUN_ID": upload.run_id,
        "WANDB_MODE": "offline" if upload.mode == "offline" else "online",
        "WANDB_SILENT": "true",  # looking for a login then needs no network
        "WANDB_DATA_DIR": str(staging / "data"),
        "WANDB_CACHE_DIR": str(staging / "cache"),
    }


def send(upload: Upload, limit_s: float | None = None) -> WandbRun:
    """Runs the client in a child process, for at most `limit_s`. Never raises."""
    limit_s = limit_s or (_OFFLINE_LIMIT_S if upload.mode == "offline" else _ONLINE_LIMIT_S)
    command = [sys.executable, "-m", __name__, json.dumps(asdict(upload))]
    try:
        child = subprocess.Popen(
            command,
            env=_client_environment(upload),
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


def _log(upload: Upload) -> WandbRun:
    variable_tags = os.environ.pop("WANDB_TAGS", "").split(",")
    import wandb

    logged_in = upload.mode != "offline" and wandb.login(prompt=False, verify=False)
    if upload.mode == "online" and not logged_in:
        return WandbRun("failed", message=NOT_LOGGED_IN)
    mode: Literal["online", "offline"] = "online" if logged_in else "offline"
    result = without_secrets(load_result(upload.path))  # an earlier release removed fewer
    options = result.config["wandb"]
    # Labels are cut to wandb's limits. They may be from a release that checked none, or may have grown as a
    # secret was taken out. The id comes from the environment, the only place that counts under an agent.
    run = wandb.init(
        mode=mode,
        dir=Path(upload.path).resolve().parent,
        project=upload.project or options["project"] or os.environ.get("WANDB_PROJECT") or "distbench",
        entity=upload.entity or options["entity"],
        group=options["group"] and options["group"][:MAX_GROUP_CHARACTERS],
        name=options["name"] or os.environ.get("WANDB_NAME") or _default_name(result),
        tags=[tag[:MAX_TAG_CHARACTERS] for tag in options["tags"] or variable_tags if tag] or None,
        job_type=os.environ.get("WANDB_JOB_TYPE") or result.config["task"],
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
    reason = NOT_LOGGED_IN if upload.mode != "offline" and not logged_in else None
    logged = WandbRun(mode, run.id, run.url if logged_in else None, str(Path(run.dir).parent), reason)
    run.finish(exit_code=0 if result.status in GOOD_STATUSES else 1)
    return logged


def _default_name(result: Result) -> str:
    config = result.config
    parts = (result.model.name, config["task"], config["parallel"]["name"], config["compile"]["name"])
    return "-".join((*parts, config["precision"], f"x{result.environment.get('world_size', 1)}"))


if __name__ == "__main__":
    try:
        outcome = _log(Upload(**json.loads(sys.argv[1])))
    except Exception as error:
        outcome = WandbRun("failed", message=redact(first_line(error)))
    print(_REPLY + json.dumps(asdict(outcome)))
