"""Keeps credentials out of everything that is stored or sent."""

import os
import re
from typing import Any

REDACTED = "[redacted]"
_SECRET_WORDS = r"(?:api_?key|access_?key|secret(?:_key)?|password|passwd|credentials?|jwt)"
_SECRET_VARIABLE = re.compile(rf"(^|_)({_SECRET_WORDS}|token|key)($|_)", re.IGNORECASE)
# Narrower than for variables: pad_token and num_key_value_heads are no secrets.
_SECRET_KEY = rf"(?:(?:\w*_)?{_SECRET_WORDS}|(?:(?:hf|auth|use_auth|access|api)_)?token)"
_SECRET_SETTING = re.compile(rf"(?<!\w)({_SECRET_KEY}=)[^\s&,]{{8,}}", re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST_SECRET = 8  # shorter values, such as 1 or true, would blank out ordinary text


def redact(value: Any) -> Any:
    """A copy of JSON-like `value` without secret settings, logins in URLs or secret variables' values."""
    known = [
        text
        for name, text in os.environ.items()
        if _SECRET_VARIABLE.search(name) and len(text) >= _SHORTEST_SECRET
    ]
    return _redact(value, sorted(known, key=len, reverse=True))


def _redact(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: REDACTED if _is_secret(key, item) else _redact(item, known) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_redact(item, known) for item in value]
    if isinstance(value, str):
        for secret in known:
            value = value.replace(secret, REDACTED)
        value = _SECRET_SETTING.sub(rf"\1{REDACTED}", value)
        return _HUB_TOKEN.sub(REDACTED, _URL_LOGIN.sub(REDACTED, value))
    return value


def _is_secret(key: object, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_SECRET_KEY, str(key), re.IGNORECASE) is not None
