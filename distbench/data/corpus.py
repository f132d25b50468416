"""Reads tokens from a text or JSON Lines file, no further than they are needed."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from distbench.common.textfile import encoding_note, open_text
from distbench.errors import BadInput

MAX_TOKENS = 2**23  # a run that needs more starts again from the beginning
MAX_RECORD_CHARACTERS = 2**26
_PIECE_CHARACTERS = 2**16
_MARGIN_TOKENS = 64  # the tokens just before a cut may differ from those of the uncut text


def read_tokens(path: Path, encode: Callable[[str], list[int]], wanted: int) -> np.ndarray:
    """The first `wanted` tokens of the file's non-blank lines, or all if there are fewer."""
    with open_text(path) as stream:
        pieces = _pieces(stream, path)
        parts: list[str] = []
        length, target = 0, 5 * (wanted + _MARGIN_TOKENS)
        while True:
            while length < target and (piece := next(pieces, None)) is not None:
                parts.append(piece)
                length += len(piece)
            tokens = encode("".join(parts))
            if length < target or len(tokens) >= wanted + _MARGIN_TOKENS:
                return np.array(tokens[:wanted], dtype=np.int64)
            target = 2 * length


def corpus_notes(path: Path) -> list[str]:
    """What a result says of how the file was read."""
    with open_text(path) as stream:
        note = encoding_note(path, stream)
    return [note] if note else []


def read_pieces(path: Path) -> Iterator[str]:
    """The text that read_tokens encodes, a line or less at a time."""
    with open_text(path) as stream:
        yield from _pieces(stream, path)


def _pieces(stream: TextIO, path: Path) -> Iterator[str]:
    if _is_json_lines(stream, path):
        for text in _records(stream, path):
            lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
            yield from (f"{line}\n" for line in lines if line.strip())
        return
    inside_line = False
    # A file may be one endless line.
    while piece := stream.readline(_PIECE_CHARACTERS):
        if inside_line or piece.strip():
            yield piece
            inside_line = not piece.endswith("\n")
    if inside_line:
        yield "\n"


def _is_json_lines(stream: TextIO, path: Path) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    first = stream.read(_PIECE_CHARACTERS).lstrip().partition("\n")[0]
    stream.seek(0)
    try:
        record = json.loads(first)
    except (ValueError, RecursionError):
        return first.startswith('{"text"')
    return isinstance(record, dict) and "text" in record


def _records(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), start=1):
        where = f"{path} line {number}"
        if len(line) == MAX_RECORD_CHARACTERS:
            raise BadInput(f"{where} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"), strict=False)  # files joined by cat keep their marks
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deeply nested")
            raise BadInput(f"{where} is not JSON ({cause}); JSON Lines has one object a line") from None
        if not isinstance(record, dict):
            raise BadInput(f'{where} is not an object with a "text" field')
        if "text" not in record:
            raise BadInput(f'{where} has no "text" field, only: {", ".join(record)[:200]}')
        if not isinstance(record["text"], str | None):
            raise BadInput(f'{where}: "text" is not a string')
        # JSON may escape half of a surrogate pair, which no tokenizer takes.
        yield (record["text"] or "").encode("utf-8", errors="replace").decode()
