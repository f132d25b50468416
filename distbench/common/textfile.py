"""Opens text the way people save it. Every file that a user supplies is decoded here."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distbench.errors import BadInput

_SNIFF_BYTES = 4096
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"\x1f\x8b": "a gzip file",
    b"PK\x03\x04": "a zip or Office file",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
    b"\x28\xb5\x2f\xfd": "a zstd file",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


# Deciding byte by byte lets a file be read as a stream, even if its first accent comes late.
codecs.register_error("distbench-windows-1252", _as_windows_1252)


def _encoding(head: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadInput(f"{path} is {kind}; save it as plain text")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if even + odd == 0:
        return "utf-8-sig"
    # UTF-16 without a mark: the zero bytes of spaces and Latin letters all fall on one side.
    if max(even, odd) > len(head) / 20 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    raise BadInput(f"{path} is not a text file")


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Yields `path` as text with "\\n" line ends: UTF-8, UTF-16, UTF-32 or Windows-1252, marked or not."""
    try:
        # A pipe would block, and cannot be read once by each rank.
        if not path.is_file():
            raise BadInput(f"{path} is not a regular file" if path.exists() else f"{path} does not exist")
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(_SNIFF_BYTES), path)
            raw.seek(0)
            errors = "distbench-windows-1252" if encoding == "utf-8-sig" else "strict"
            yield io.TextIOWrapper(raw, encoding=encoding, errors=errors)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is damaged: it is not valid {error.encoding}") from error


def read_text(path: Path, most_characters: int) -> str:
    """The whole of a file that must be small."""
    with open_text(path) as stream:
        text = stream.read(most_characters + 1)
    if len(text) > most_characters:
        raise BadInput(f"{path} is larger than the limit of {most_characters:,} characters")
    return text


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turns a failure to write, such as on a full disk, into BadInput."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write to {place}: {error.strerror}") from None
