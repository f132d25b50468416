"""Reads JSON Lines one line at a time, and tells which format a data file has."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TextIO

from distbench.common.textfile import open_text
from distbench.errors import BadInput

MAX_RECORD_CHARACTERS = 2**26
_FIRST_LINE_CHARACTERS = 2**16
_FIELDS = '"text", "messages", or "prompt" and "completion"'

Format = Literal["plain", "text", "messages", "prompt_completion"]
Record = dict[str, Any]


def find_format(path: Path) -> tuple[Format, list[str]]:
    """The format that the first record has, and a note if it could be taken for another."""
    with open_text(path) as stream:
        if not is_json_lines(stream, path):
            misnamed = _chat_format(_first_object(stream) or {})
            return "plain", [f"{path} is read as plain text; to read its chats, name it *.jsonl"] * bool(
                misnamed
            )
        for where, line in numbered_lines(stream, path):
            record = parse_record(line, where)
            chat = _chat_format(record)
            if "text" in record:
                return "text", [f'{path} is read by its "text" field; to read its chats, drop that'] * bool(
                    chat
                )
            if not chat:
                fields = ", ".join(record)[:200]
                raise BadInput(f'{where} has no "text" field, only: {fields}; a record needs {_FIELDS}')
            return chat, []
    return "text", []


def _chat_format(record: Record) -> Format | None:
    if record.get("messages") is not None:
        return "messages"
    return "prompt_completion" if {"prompt", "completion"} <= record.keys() else None


def is_json_lines(stream: TextIO, path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json") or "text" in (_first_object(stream) or ())


def _first_object(stream: TextIO) -> Record | None:
    first = stream.read(_FIRST_LINE_CHARACTERS).lstrip().partition("\n")[0]
    stream.seek(0)
    try:
        record = json.loads(first)
    except (ValueError, RecursionError):
        return {"text": None} if first.startswith('{"text"') else None  # the line may be longer than was read
    return record if isinstance(record, dict) else None


def numbered_lines(stream: TextIO, path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that name it in a message."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS), ""), start=1):
        where = f"{path} line {number}"
        if len(line) == MAX_RECORD_CHARACTERS:
            raise BadInput(f"{where} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        if line := line.lstrip("\ufeff").strip():  # files joined by cat keep their marks
            yield where, line


def parse_record(line: str, where: str) -> Record:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deeply nested")
        raise BadInput(f"{where} is not JSON ({cause}); JSON Lines has one object a line") from None
    if not isinstance(record, dict):
        raise BadInput(f"{where} is not an object with {_FIELDS}; JSON Lines has one object a line")
    return record


def text_of(record: Record, where: str) -> str:
    if "text" not in record:
        raise BadInput(f'{where} has no "text" field, only: {", ".join(record)[:200]}')
    if not isinstance(record["text"], str | None):
        raise BadInput(f'{where}: "text" is not a string')
    return whole_characters(record["text"] or "")


def whole_characters(text: str) -> str:
    """JSON may escape half of a surrogate pair, which no tokenizer takes. It becomes one question mark."""
    return text.encode("utf-8", errors="replace").decode()
