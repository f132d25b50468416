"""Opens text the way people save it. Every file that a user supplies is decoded here."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import chardet

from distbench.common.console import complain
from distbench.errors import BadInput

HEAD_BYTES = 2**22  # which tell the encoding, since a corpus may be larger than memory
# The candidates, and their usual names. Given all that it has, chardet takes short text for rare encodings.
_ENCODINGS = {
    "ascii": None,
    "utf-8": None,
    "utf-8-sig": None,
    "utf-16": "UTF-16",
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "utf-32": "UTF-32",
    "cp1252": "Windows-1252",
    "cp932": "Shift-JIS",
    "gb18030": "GBK",
    "cp949": "EUC-KR",
    "cp1251": "Windows-1251",
    "koi8-r": "KOI8-R",
}
_NOT_TEXT = {
    b"\x1f\x8b": "a gzip file",
    b"PK\x03\x04": "a zip or Office file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"\x28\xb5\x2f\xfd": "a zstd file",
}


def _drop_a_cut_character(error: UnicodeError) -> tuple[str, int]:
    """`head -c` may end a file inside a character. Any other bad byte stays an error."""
    cut = ("unexpected end of data", "incomplete multibyte sequence")
    if isinstance(error, UnicodeDecodeError) and error.reason in cut:
        return "", error.end
    raise error


codecs.register_error("distbench-cut", _drop_a_cut_character)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Yields `path` as text with "\\n" line ends. The caller passes on what `encoding_note` returns."""
    try:
        # A pipe would block, and cannot be read once by each rank.
        if not path.is_file():
            raise BadInput(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
        with path.open("rb") as raw:
            head = raw.read(HEAD_BYTES)
            for magic, kind in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise BadInput(f"{path} is {kind}; save it as plain text")
            found = chardet.detect(
                head, max_bytes=HEAD_BYTES, include_encodings=_ENCODINGS, compat_names=False
            )
            # Token ids, as nanoGPT stores them in .bin files, would pass for UTF-16.
            if path.suffix == ".bin" or (not found["encoding"] and b"\0" in head[:4096]):
                raise BadInput(f"{path} is not a text file, is damaged or has null bytes; save it as UTF-8")
            encoding = found["encoding"] if _ENCODINGS.get(found["encoding"] or "") else "utf-8-sig"
            raw.seek(0)
            try:
                yield io.TextIOWrapper(raw, encoding, "distbench-cut")
            except UnicodeDecodeError as error:
                place = raw.tell() - len(error.object) + error.start
                raise BadInput(
                    f"{path} is damaged or mixes encodings at byte {place:,}; save it as UTF-8"
                ) from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def encoding_note(path: Path, stream: io.TextIOWrapper) -> str | None:
    """Names any encoding but UTF-8, since it is a guess that the user must be able to check."""
    name = _ENCODINGS[stream.encoding]
    return name and f"{path} is not UTF-8, and was read as {name}"


def read_text(path: Path, most_characters: int) -> str:
    """The whole of a file that must be small."""
    with open_text(path) as stream:
        text = stream.read(most_characters + 1)
    if len(text) > most_characters:
        raise BadInput(f"{path} is larger than the limit of {most_characters:,} characters")
    if (note := encoding_note(path, stream)) and os.environ.get("RANK", "0") == "0":
        _say_once(note)
    return text


@cache
def _say_once(note: str) -> None:
    complain(note)  # a sweep reads the same file for each point


def encode_like(path: Path, text: str) -> bytes:
    """`text` as the new content of `path`: in UTF-8, unless the file is in a code page.

    A code page may have been guessed wrongly. Written back in the same one, comments keep their bytes.
    """
    encoding = "utf_8"
    if path.exists():
        with open_text(path) as stream:
            encoding = stream.encoding
    if encoding.startswith("utf"):
        return text.encode(errors="replace")
    stored = path.read_bytes()
    with suppress(UnicodeError):
        if stored.decode(encoding).encode(encoding) == stored:
            return text.encode(encoding)
    raise BadInput(f"{path} cannot be written back as {_ENCODINGS[encoding]} without loss; save it as UTF-8")


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turns a failure to write, such as on a full disk, into BadInput."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write to {place}: {error.strerror}") from None
