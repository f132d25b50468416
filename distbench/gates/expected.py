"""Reads and rewrites the expected files of PyTorch's harness, as people and spreadsheets save them."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distbench.common.textfile import read_text
from distbench.errors import BadInput
from distbench.gates.columns import (
    CPU_FORMATS,
    FIGURES,
    KNOWN,
    SELECTORS,
    STATUSES,
    WORDS,
    column_name,
    names_a_figure,
    read_cell,
    refuse_doubles,
    why_ignored,
)
from distbench.results.upstream import as_cell, csv_line

MAX_CHARACTERS = 16_000_000
MAX_ROWS = 50_000
_MOST_LINES_A_ROW = 20

_IN_A_FILE_NAME = {
    "dev": {"cpu": r"cpu(?!.?offload)", "cuda": r"cuda|gpu"},
    "task": {"train": r"train(ing)?", "inference": r"infer(ence)?|expected_ci_speedup"},
}
_EMPTY = ("", "-", "na", "n/a", "null", "none")
_DELIMITERS = ",;\t|"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


@dataclass
class Row:
    line: int  # the first, counted from 1; 0 for a row that is not in the file yet
    cells: list[str]  # as written
    values: dict[str, Any]  # of the known columns; an empty cell is left out
    span: int = 1  # a quoted cell may hold line breaks
    comment: str = ""
    changed: bool = False

    @property
    def name(self) -> str:
        return self.values["name"]


@dataclass
class Expected:
    path: Path
    columns: list[str]
    lines: list[str]
    delimiter: str = ","
    rows: list[Row] = field(default_factory=list)
    decimal_comma: bool = False
    headings: list[str] = field(default_factory=list)  # as written; none in a file without a header
    ignored: list[str] = field(default_factory=list)  # the lines and columns that were not read, in words
    scope: dict[str, str] = field(default_factory=dict)  # the dev and task of rows that name none

    @property
    def is_cpu_format(self) -> bool:
        return self.columns in CPU_FORMATS

    def set(self, row: Row, column: str, value: object) -> str | None:
        """Returns the change in words, if it is one."""
        text = as_cell(value)
        if isinstance(value, float) and self.decimal_comma:
            text = text.replace(".", ",")
        row.cells += [""] * (len(self.columns) - len(row.cells))
        index = self.columns.index(column)
        old = row.cells[index].strip()
        if old == text:
            return None
        row.cells[index], row.changed = text, True
        return f"{column} {old} -> {text or 'empty'}" if old else f"{column} {text}"

    def text(self) -> str:
        """The file with its changed rows. Every other line, comments too, stays as it is."""
        lines: list[str | None] = list(self.lines)
        for row in self.rows:
            if row.changed:
                written = csv_line(row.cells, self.delimiter) + row.comment
                if row.line:
                    lines[row.line - 1 : row.line - 1 + row.span] = [written, *[None] * (row.span - 1)]
                else:
                    lines.append(written)
        return "".join(f"{line}\n" for line in lines if line is not None)


def blank_expected(path: Path) -> Expected:
    columns = ["name", "accuracy", "graph_breaks", "dev", "task"]
    return Expected(path, columns, [",".join(columns)])


def read_expected(path: Path) -> Expected:
    lines = read_text(path, MAX_CHARACTERS).rstrip("\n").split("\n")
    if sum(1 for line in lines if line.strip()) > MAX_ROWS:
        raise BadInput(f"{path} has more rows than the limit of {MAX_ROWS:,}")
    expected, start = _find_start(path, lines)
    with _at_line(path, start + 1):
        refuse_doubles(expected.headings or expected.columns, expected.columns)
    _read_titles(expected, start)
    _read_rows(expected, start + bool(expected.headings))
    with _at_line(path, start + 1):
        expected.ignored[:0] = _ignored_columns(expected)
        if not any(column in FIGURES for column in expected.columns):
            raise BadInput(f"none of {', '.join(expected.headings):.200} is checked; {_WHAT_IS_READ}")
    expected.scope = _scope(expected)
    return expected


@contextmanager
def _at_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (BadInput, csv.Error) as error:
        raise BadInput(f"{path}, line {number}: {error}") from None


def _find_start(path: Path, lines: list[str]) -> tuple[Expected, int]:
    """Finds the header, or the first row of a file that has none."""
    for index, line in enumerate(lines):
        if not re.search("name|static|dynamic", line, re.IGNORECASE):
            continue
        for delimiter in _DELIMITERS:
            cells = _words(_without_comment(line)[0], delimiter)
            columns = list(map(column_name, cells))
            if "name" in columns and any(map(names_a_figure, columns)):
                return Expected(path, columns, lines, delimiter, headings=cells), index
            for layout in CPU_FORMATS:
                if len(cells) > 4 and columns[layout.index("shape")] in WORDS["shape"]:
                    return Expected(path, list(layout), lines, delimiter), index
    first = next((i for i, line in enumerate(lines) if _without_comment(line)[0].strip()), None)
    if first is None:
        raise BadInput(f"{path} is empty")
    raise BadInput(f"{path}, line {first + 1}: found no header in {lines[first]!r:.80}; {_WHAT_IS_READ}")


_WHAT_IS_READ = (
    f"rows come below a header with name and any of {', '.join(FIGURES)}, "
    "or are name,[backend,]dtype,static|dynamic,default|cpp,speedup"
)


def _read_titles(expected: Expected, start: int) -> None:
    """Lists the lines above the table. Taking a row for a title would drop an expectation."""
    for number, line in enumerate(expected.lines[:start], 1):
        text, comment = _without_comment(line)
        where = f"{expected.path}, line {number}"
        if _looks_like_a_row(expected, text):
            raise BadInput(f"{where}: this looks like a row, but {_WHAT_IS_READ}. Start a title with #")
        # The harness keeps the header of this format in a comment, and only that says what the figure is.
        headings = _words(comment.lstrip(" #"), expected.delimiter)
        if not expected.headings and len(headings) == len(expected.columns) and headings[0] == "name":
            last = column_name(headings[-1])
            if names_a_figure(last) and "speedup" not in last:
                raise BadInput(f"{where}: the column {headings[-1]!r:.80} is no speed-up; {_WHAT_IS_READ}")
        if _clean(text).strip(f'{_DELIMITERS}" '):
            expected.ignored.append(f"line {number}, a title: {text.strip()}")
        else:
            _list_if_a_row(expected, number, comment)


def _list_if_a_row(expected: Expected, number: int, comment: str) -> None:
    if expected.delimiter in comment and _looks_like_a_row(expected, comment):
        expected.ignored.append(f"line {number}, a comment: {comment.strip()}")


def _looks_like_a_row(expected: Expected, text: str) -> bool:
    signs = (*STATUSES, *WORDS["shape"], *WORDS["wrapper"])
    for delimiter in _DELIMITERS:
        cells = _words(text, delimiter)
        if any(cell.lower() in signs for cell in cells[1:]):
            return True
        for column, cell in zip(expected.columns, cells if len(cells) > 1 else (), strict=False):
            with suppress(BadInput):
                if column in FIGURES and read_cell(column, cell) is not None:
                    return True
    return False


def _read_rows(expected: Expected, start: int) -> None:
    seen: dict[tuple, Row] = {}
    while start < len(expected.lines):
        row = Row(start + 1, [], {})
        with _at_line(expected.path, row.line):
            _split_row(expected, row)
            start += row.span
            words = [_clean(cell) for cell in row.cells]
            if not any(words):
                _list_if_a_row(expected, row.line, row.comment)
                continue
            if _repeats_the_header(expected, words):
                continue
            row.values = _values(expected, words)
            key = tuple(str(row.values.get(c)).lower() for c in ("name", *SELECTORS, "batch_size"))
            first = seen.setdefault(key, row)
            if any(first.values.get(figure) != row.values.get(figure) for figure in FIGURES):
                raise BadInput(f"{row.name} has other values on line {first.line}; keep one row")
        expected.rows.append(row)


def _repeats_the_header(expected: Expected, cells: Sequence[str]) -> bool:
    """As files that were joined do."""
    pairs = zip(cells, expected.columns, strict=False)
    return len(cells) >= len(expected.columns) and all(column_name(cell) == name for cell, name in pairs)


def _ignored_columns(expected: Expected) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for place, heading in enumerate(expected.headings):
        if expected.columns[place] in KNOWN:
            continue
        cells = [_clean(row.cells[place]) for row in expected.rows if place < len(row.cells)]
        cells = [cell for cell in cells if cell.lower() not in _EMPTY]
        if heading or cells:
            title = f"{heading!r:.80}" if heading else f"{place + 1} (it has no heading)"
            by_reason.setdefault(why_ignored(title, place, expected.columns, cells), []).append(title)
    return [f"column {', '.join(titles)}: {reason}" for reason, titles in by_reason.items()]


def _scope(expected: Expected) -> dict[str, str]:
    """The harness says in a file's name what it is for, as in cpu_inductor_torchbench_inference.csv."""
    scope = {"dev": "cpu"} if expected.is_cpu_format else {}
    stem = expected.path.stem.lower()
    for column, words in _IN_A_FILE_NAME.items():
        named = [value for value, word in words.items() if re.search(rf"(?<![a-z])({word})(?![a-z])", stem)]
        if len(named) == 1:
            scope[column] = named[0]
    return scope


def _without_comment(line: str) -> tuple[str, str]:
    """A `#` outside quotes starts a comment, unless it is inside a word or is a spreadsheet's error."""
    if line.lstrip().startswith(("#", '"#', "```")):
        return "", line
    if "#" not in line:
        return line, ""
    for mark in re.finditer(r'"[^"]*(?:"|$)|(?<=[\s\d,;|])#(?!N/A|[A-Z/0]+[!?])', line):
        if mark[0] == "#":
            kept = line[: mark.start()].rstrip(" ")
            return kept, line[len(kept) :]
    return line, ""


def _cells(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _words(text: str, delimiter: str) -> list[str]:
    """The cells of a line that need not be a row."""
    try:
        return [_clean(cell) for cell in _cells(text, delimiter)]
    except csv.Error:
        return []


def _split_row(expected: Expected, row: Row) -> None:
    text, row.comment = _without_comment(expected.lines[row.line - 1])
    # A cell that ends with the line break that was added is still inside its quotes.
    while '"' in text and _cells(f"{text}\n", expected.delimiter)[-1].endswith("\n"):
        if row.line + row.span > len(expected.lines) or row.span > _MOST_LINES_A_ROW:
            raise BadInput("a quotation mark is never closed")
        text += "\n" + expected.lines[row.line - 1 + row.span]
        row.span += 1
    row.cells = _cells(text, expected.delimiter)
    if text.strip() and len(row.cells) < len(expected.columns) and expected.delimiter in row.comment:
        # The row would lose cells, so the # was part of one, as in a column of notes.
        row.cells, row.comment = _cells(text + row.comment, expected.delimiter), ""


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()


def _values(expected: Expected, cells: list[str]) -> dict[str, Any]:
    columns = expected.columns
    too_many = any(cells[len(columns) :])
    if too_many or (1 < len(cells) < len(columns) and expected.is_cpu_format):
        hint = "; a decimal comma needs quotes or semicolons" * (too_many and expected.delimiter == ",")
        raise BadInput(f"it has {len(cells)} cells where {len(columns)} are expected{hint}")
    values: dict[str, Any] = {}
    for column, cell in zip(columns, cells, strict=False):
        cell = cell.removeprefix("'")
        if column in KNOWN and cell.lower() not in (("",) if column in ("name", "backend") else _EMPTY):
            values[column] = read_cell(column, cell)
            expected.decimal_comma |= column in FIGURES and "," in cell
    if "name" not in values:
        raise BadInput("the name is empty")
    if len(cells) == 1:
        raise BadInput(
            f"{cells[0]!r:.80} is no row: it has no {expected.delimiter!r}. Start a comment with #"
        )
    return values
