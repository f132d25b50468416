"""wandb's settings, and the refusal before a run of those that wandb would reject after it.

Importing wandb takes a second or two, so the common settings are checked here without it.
"""

import configparser
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from distbench.common.secrets import redact
from distbench.config.schema import WandbConfig
from distbench.errors import BadInput, unknown

MAX_TAG_CHARACTERS = 64
MAX_GROUP_CHARACTERS = 128
# For each label: its variable, its most characters, and those that it must not have. The limits of the
# group, the job type and the id are the server's, which an offline run meets only when it is uploaded.
_LABELS = {
    "project": ("WANDB_PROJECT", 128, "/\\#?%:"),
    "group": ("WANDB_RUN_GROUP", MAX_GROUP_CHARACTERS, ""),
    "job type": ("WANDB_JOB_TYPE", 64, ""),
    "run id": ("WANDB_RUN_ID", 64, ":;,#?/'"),
    "tag": ("WANDB_TAGS", MAX_TAG_CHARACTERS, ""),
}
_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}
_ONLINE_MODES = ("online", "run", "shared")
# distbench sets these for the client, or drops them.
_REPLACED = ("WANDB_MODE", "WANDB_SILENT", "WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_SERVICE")
# wandb takes any text for these.
_FREE = ("WANDB_ENTITY", "WANDB_NAME", "WANDB_NOTES", "WANDB_ERROR_REPORTING", "WANDB_CONFIG_DIR")
_CLIENT_LIMIT_S = 15
_ASK_THE_CLIENT = """
import os, sys, wandb
settings = wandb.Settings()
for name in sys.argv[1:]:
    try:
        settings.update_from_env_vars({name: os.environ[name]})
    except Exception as error:
        print(f"{name}:", error.errors()[0]["msg"] if hasattr(error, "errors") else error)
        break
"""


def wandb_variables() -> dict[str, str]:
    """Those that go to the client as they are. An empty one counts as not set."""
    found = {name: text for name, text in os.environ.items() if name.startswith("WANDB_") and text}
    return {name: text for name, text in found.items() if name not in _REPLACED}


def resolve_mode(mode: str) -> str:
    """`auto` yields to WANDB_MODE, and then to what `wandb offline` or `wandb disabled` has stored."""
    if mode != "auto":
        return mode
    asked = os.environ.get("WANDB_MODE")
    if asked and asked not in (*_MODES, *_ONLINE_MODES):
        raise unknown("WANDB_MODE", asked, ("online", "offline", "disabled"))
    return _MODES.get(asked or _stored_mode(), "auto")


def _stored_mode() -> str:
    files = [Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings")]
    for root in (".", os.environ.get("WANDB_DIR") or "."):
        files += [Path(root, "wandb", "settings"), Path(root, ".wandb", "settings")]
    settings = configparser.ConfigParser(interpolation=None)
    for file in files:
        with suppress(configparser.Error, UnicodeError):  # wandb passes over a damaged file too
            settings.read(os.path.expanduser(file))
    return settings.get("default", "mode", fallback="")


def forget_run_id() -> None:
    """For a command that starts several runs. Under one WANDB_RUN_ID, each would overwrite the last."""
    os.environ.pop("WANDB_RUN_ID", None)


def check_wandb(options: WandbConfig) -> None:
    """Raises BadInput if the run is to be logged, and wandb would reject one of its keys or variables."""
    if resolve_mode(options.mode) == "disabled":
        return
    check_label("project", options.project, "wandb.project")
    check_label("group", options.group, "wandb.group")
    for tag in options.tags:
        check_label("tag", tag, "wandb.tags")
    check_variables()


def check_label(kind: str, text: str | None, source: str) -> None:
    if text is None or (not text and kind != "tag"):
        return
    _, most, forbidden = _LABELS[kind]
    if not 0 < len(text) <= most:
        raise BadInput(f"{source}: a {kind} of wandb has 1 to {most} characters, and this has {len(text)}")
    if found := [character for character in forbidden if character in text]:
        hint = "; give the team as the entity" if kind == "project" and found[0] == "/" else ""
        raise BadInput(f"{source}={text}: a {kind} of wandb cannot have {found[0]!r} in it{hint}")


def check_variables() -> None:
    variables = wandb_variables()
    for name in ("WANDB_API_KEY", "WANDB_RUN_ID"):
        if (text := variables.get(name, "")) != text.strip():
            raise BadInput(f"{name} begins or ends with white space, which wandb rejects")
    for kind, (name, _, _) in _LABELS.items():
        if text := variables.pop(name, ""):
            for label in text.split(",") if kind == "tag" else [text]:
                check_label(kind, label, name)
    others = {name: text for name, text in variables.items() if name not in (*_FREE, "WANDB_API_KEY")}
    # Only rank 0 logs.
    if others and os.environ.get("RANK", "0") == "0" and (problem := _ask_the_client(*others.items())):
        raise BadInput(f"wandb rejects {problem}")


@cache
def _ask_the_client(*variables: tuple[str, str]) -> str:
    """In a child, so that no rank holds wandb in its memory. No answer is no reason to refuse a run."""
    command = [sys.executable, "-P", "-c", _ASK_THE_CLIENT, *(name for name, _ in variables)]
    environment = {"WANDB_ERROR_REPORTING": "false", **os.environ}
    with suppress(OSError, subprocess.TimeoutExpired):
        answer = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CLIENT_LIMIT_S
        )
        return redact(" ".join(answer.stdout.decode(errors="replace").split()))[:300]
    return ""
