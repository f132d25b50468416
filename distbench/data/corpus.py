"""Reads tokens from a text or JSON Lines file, no further than they are needed."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from distbench.common.textfile import encoding_note, open_text
from distbench.data.records import is_json_lines, numbered_lines, parse_record, text_of

MAX_TOKENS = 2**23  # a run that needs more starts again from the beginning
_PIECE_CHARACTERS = 2**16
MARGIN_TOKENS = 64  # the tokens just before a cut may differ from those of the uncut text


def read_tokens(path: Path, encode: Callable[[str], list[int]], wanted: int) -> np.ndarray:
    """The first `wanted` tokens of the file's non-blank lines, or all if there are fewer."""
    with open_text(path) as stream:
        pieces = _pieces(stream, path)
        parts: list[str] = []
        length, target = 0, 5 * (wanted + MARGIN_TOKENS)
        while True:
            while length < target and (piece := next(pieces, None)) is not None:
                parts.append(piece)
                length += len(piece)
            tokens = encode("".join(parts))
            if length < target or len(tokens) >= wanted + MARGIN_TOKENS:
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
    if is_json_lines(stream, path):
        for where, line in numbered_lines(stream, path):
            text = text_of(parse_record(line, where), where)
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
