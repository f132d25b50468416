"""Sizes and durations as people type and read them."""

import re

from distbench.errors import BadInput

_PREFIXES = "kmgt"


def parse_size(text: str | int) -> int:
    """Bytes in `80GiB`, `1.5 GB` or a plain number. KB to TB are decimal; KiB to TiB are binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match or float(match[1]) == 0:
        raise BadInput(f"{text!r} is not a size; write it like 80GiB or 500MB")
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def parse_seconds(text: str) -> float:
    """Seconds in `90`, `90s`, `10m` or `1.5h`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(s|m|min|h)?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise BadInput(f"{text!r} is not a duration; write it like 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def format_size(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.2f} {unit}"
    return f"{size:.0f} B"
