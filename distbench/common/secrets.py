"""Keeps credentials out of everything that is stored or sent, and leaves every label as it is.

A secret is known by the name that it stands under, or by its shape. A value that is known by its name in
one place is removed from the other places too, such as a traceback that repeats it.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

REDACTED = "[redacted]"
_SHORTEST_ECHO = 3  # shorter values would blank out ordinary text
_NEVER_A_COINCIDENCE = 16  # characters; a shorter password may well be a word such as `inductor`

# Names, in lower case with underscores.
_SERVICES = (
    "api|access|secret|private|auth|oauth|bearer|refresh|session|license|signing|encryption|account|client"
    "|master|admin|bot|deploy|ssh|db|hf|hub|huggingface|wandb|github|gh|gitlab|slack|openai|anthropic|aws"
    "|azure|gcp|s3|ngc|comet|neptune|mlflow|kaggle|docker|registry|smtp|proxy"
)
_MODEL_WORDS = (
    "pad|padding|eos|bos|unk|sep|cls|class|mask|eot|eod|eom|boi|eoi|start|end|stop|special|image|img|video"
    "|audio|vision|text|prefix|suffix|middle|blank|delimiter|sentinel|pool|pooling|per|next|first|last|new"
    "|input|output|label|target|model"
)
_CREDENTIAL = re.compile(
    r"(^|_)([a-z]*passw(or)?ds?|passphrase|secrets?|credentials?|jwt|authorization|cookies?"
    rf"|({_SERVICES})_?(key|token)s?)(_|$)|({_SERVICES})_(pass|pw|pat)$|_pwd$|^(token|auth|pw|pwd)$"
)
_HARMLESS = re.compile(
    r"_(path|file|dir|url|name|type|len|length|size|dim|index|ids|token_id)$|(^|_)(cache|sort|public)_key$"
)
_OF_THE_MODEL = re.compile(rf"(^|_)({_MODEL_WORDS})_(key|token)s?$")
_KEY_OR_TOKEN = re.compile(r"(^|_)(key|token|sig|signature)s?(_|$)")

# Values.
_SWITCH = re.compile(
    r"|true|false|null|none|yes|no|on|off|auto|[01]|\[redacted\]|_redacted_.*", re.IGNORECASE
)
_VOCABULARY = re.compile(r"<.*>|\[[A-Z_]+\]|-?\d{1,7}(\.\d+)?|\W+")
_SHAPES = re.compile(
    r"(?<=://)[^/\s]+(?=@)"  # the login of a URL
    r"|(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{20,}|(github_pat|wandb_v1)_\w{20,}"
    r"|(glpat|xox[abprs])-[\w-]{16,}|sk-(?=[\w-]{0,40}[A-Za-z0-9]{20})[\w-]+|(AKIA|ASIA)[A-Z0-9]{16}"
    r"|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(-----END [A-Z ]*PRIVATE KEY-----|$)"
)
_BEARER = re.compile(
    r"\b(bearer\s+)(?!(?:token|auth[a-z]*|scheme)s?(?![\w.-]*\w))[\w.~+/=-]*[\w=]", re.IGNORECASE
)
# `name=value`, `name: value`, `"name": "value"`, `name = "value"` and `--name value`.
_NAME = re.compile(r"""(?<![\w-])(?:(--[\w-]+) (?!-)|([\w-]+)(?:\\?["'])?(?:=(?!=)|:[ \t]*| = (?=b?["'])))""")
_VALUE = re.compile(
    r"""b?\\?(?P<quote>["'])(?P<quoted>.*?)\\?(?P=quote)"""
    r"""|(?:(?i:bearer|basic|token) )?(?P<bare>\[[^\]\n]*\]|\{[^}\n]*\}|[^\s&,"'})]+)"""
)
_ARGUMENT = re.compile(r"([+~]*[\w.-]+)=(.*)", re.DOTALL)
# The fields of a result that hold whatever somebody wrote. All others are labels.
_FREE_TEXT = re.compile(
    r"\.(message|traceback|notes|arguments|variables|sample|changes|graph_break_reasons)(\.|$)"
)
_FREE_SETTING = re.compile(r"\.(model\.config|wandb\.(name|group|tags))(\.|$)")
_KEYED_BY_LABEL = re.compile(r"\.(unit_classes|graph_break_reasons|digests)\.")

Suspicion = Literal["credential", "token", "key"]


def redact(value: Any, config: dict[str, Any] | None = None) -> Any:
    """A copy of JSON-like `value` without secrets. Those that `config` holds are removed from it too."""
    fields = list(_fields(value, "")) + list(_fields(config, ".config"))
    return _redact(value, "", _echoes(fields))


@lru_cache(maxsize=4096)
def _suspicion(name: str) -> Suspicion | None:
    """What the last part of a dotted name says of its value."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower())
    name = "_".join(words)[-200:].rstrip("_0123456789")
    if _HARMLESS.search(name):
        return None
    if _OF_THE_MODEL.search(name):
        return "key"
    if _CREDENTIAL.search(name):
        return "credential"
    return "token" if name.endswith("_token") else "key" if _KEY_OR_TOKEN.search(name) else None


def _is_secret(name: str, value: object) -> bool:
    """`x_token` is a secret unless it holds a word of a vocabulary, and `x_key` only if it looks random."""
    suspicion, text = _suspicion(name), str(value)
    if suspicion is None or _SWITCH.fullmatch(text) or _KEYED_BY_LABEL.search(name):
        return False
    if suspicion == "key":
        return _looks_random(text)
    return not (name.lower().endswith(("token", "tokens")) and _VOCABULARY.fullmatch(text))


def _looks_random(text: str) -> bool:
    """A long run of letters and digits, unlike `llama3_8b` or `Qwen2ForCausalLM`, or a UUID."""
    runs = re.findall(r"[A-Za-z0-9]{12,}|[0-9a-f-]{32,}", text)
    return any(len(run) >= 32 or (not run.isdigit() and sum(map(str.isdigit, run)) >= 3) for run in runs)


def _child(path: str, key: object) -> str:
    """All that lies below `credentials` and its like keeps that name."""
    return path if _suspicion(path.rpartition(".")[2]) == "credential" else f"{path}.{key}"


def _fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each text and each possible secret in `value`, with its dotted path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, _child(path, key))
    elif isinstance(value, list):
        for item in value:
            if not isinstance(item, float):  # there may be millions of timings
                yield from _fields(item, path)
    elif value is not None:
        yield path, value


def _echoes(fields: list[tuple[str, Any]]) -> re.Pattern[str] | None:
    """Matches the values that are known as secrets, from the environment, the command line and `fields`."""
    typed = [match.groups() for word in sys.argv[1:] if (match := _ARGUMENT.fullmatch(word))]
    typed += [(name, part) for name, text in typed if "," in text for part in text.split(",")]  # a sweep's
    named = [*os.environ.items(), *typed, *((path, str(value)) for path, value in fields)]
    settings = {value for path, value in fields if _FREE_SETTING.search(path) and not _is_secret(path, value)}
    patterns, labels = {}, None
    for name, text in named:
        if len(text) < _SHORTEST_ECHO or not _is_secret(name, text) or _is_a_place(text):
            continue
        certain = _suspicion(name) == "credential" or (_suspicion(name) == "token" and _looks_random(text))
        if certain and len(text) >= _NEVER_A_COINCIDENCE:
            patterns[text] = re.escape(text)
            continue
        if _suspicion(name) == "token" and not certain and text in settings:
            continue  # such as RUN_TOKEN=nightly-42, which also names the wandb group
        labels = labels or _redact_text("\n".join(_labels(fields)), None)
        whole = rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"
        if not re.search(whole, labels):
            patterns[text] = whole
    longest_first = [patterns[text] for text in sorted(patterns, key=len, reverse=True)]
    return re.compile("|".join(longest_first)) if patterns else None


def _is_a_place(text: str) -> bool:
    return text.startswith(("/", "~/", "./")) and os.path.exists(os.path.expanduser(text))


def _labels(fields: list[tuple[str, Any]]) -> Iterator[str]:
    """The names and values that say what ran."""
    yield REDACTED
    for path, value in fields:
        if not path:  # a line of output, such as a sweep's `model=t5 parallel=ddp`
            settings = re.findall(r"(?<![\w.])([\w.]+)=(\S+)", str(value))
            yield from _labels([(f".{name}", text) for name, text in settings])
        elif not _FREE_TEXT.search(path) and not _is_secret(path, value):
            yield path
            is_a_choice = not isinstance(value, str) or re.fullmatch(r"[a-z_]+", value)
            if is_a_choice or not _FREE_SETTING.search(path):
                yield str(value)


def _redact(value: Any, path: str, echoes: re.Pattern[str] | None) -> Any:
    if isinstance(value, dict):
        # Only among free text can a key be a sentence, as the reason for a graph break is.
        is_free = _FREE_TEXT.search(path)
        return {
            _redact_text(key, echoes) if is_free else key: _redact(item, _child(path, key), echoes)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [item if isinstance(item, float) else _redact_item(item, path, echoes) for item in value]
    if _is_secret(path, value):
        return REDACTED
    return _redact_text(value, echoes) if isinstance(value, str) else value


def _redact_item(item: Any, path: str, echoes: re.Pattern[str] | None) -> Any:
    """The value of a command-line argument runs to its end, past spaces and commas."""
    argument = _ARGUMENT.fullmatch(item) if isinstance(item, str) else None
    if argument and _is_secret(argument[1], argument[2].strip("'\"")):
        return f"{argument[1]}={REDACTED}"
    return _redact(item, path, echoes)


def _redact_text(text: str, echoes: re.Pattern[str] | None) -> str:
    text = echoes.sub(REDACTED, text) if echoes else text
    text = _BEARER.sub(rf"\1{REDACTED}", _SHAPES.sub(REDACTED, text))
    pieces, done = [], 0
    for found in _NAME.finditer(text):
        name = found[1] or found[2]
        if found.start() >= done and _suspicion(name) and (value := _VALUE.match(text, found.end())):
            part = "quoted" if value["quote"] else "bare"
            if _is_secret(name, value[part]):
                pieces += [text[done : value.start(part)], REDACTED]
                done = value.end(part)
    return "".join([*pieces, text[done:]])
