"""Reads and rewrites the expected files of PyTorch's harness, as people and spreadsheets save them."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from distbench.errors import BadInput, unknown
from distbench.results.record import Status
from distbench.results.upstream import as_cell, csv_line
from distbench.textfile import read_text

MAX_CHARACTERS = 16_000_000
MAX_ROWS = 50_000
_MOST_LINES_A_ROW = 20

# The harness's further words, and the status of ours that each stands for.
UPSTREAM_STATUSES = {
    "pass_due_to_skip": "pass_due_to_skip",
    "eager_1st_run_OOM": "OOM",
    "eager_2nd_run_OOM": "OOM",
    "eager_1st_run_fail": "eager_fail_to_run",
    "eager_2nd_run_fail": "eager_fail_to_run",
}
_STATUSES = {word.lower(): word for word in (*get_args(Status), *UPSTREAM_STATUSES)}
FIGURES = ("accuracy", "graph_breaks", "speedup", "compression_ratio")
CPU_COLUMNS = ("name", "backend", "dtype", "shape", "wrapper", "speedup")
_KNOWN = {*FIGURES, *CPU_COLUMNS, "dev", "batch_size"}
_WORDS = {"shape": ("static", "dynamic"), "wrapper": ("default", "cpp")}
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
    columns = ["name", "accuracy", "graph_breaks"]
    return Expected(path, columns, [",".join(columns)])


def read_expected(path: Path) -> Expected:
    lines = read_text(path, MAX_CHARACTERS).rstrip("\n").split("\n")
    if sum(1 for line in lines if line.strip()) > MAX_ROWS:
        raise BadInput(f"{path} has more rows than the limit of {MAX_ROWS:,}")
    expected, start = _find_start(path, lines)
    seen: dict[tuple, Row] = {}
    while start < len(lines):
        row = Row(start + 1, [], {})
        try:
            _split_row(expected, row)
            start += row.span
            words = [_clean(cell) for cell in row.cells]
            # Files that were joined repeat their header.
            if not any(words) or _columns(words[: len(expected.columns)]) == expected.columns:
                continue
            row.values = _values(expected, words)
            key = tuple(str(row.values.get(c)).lower() for c in (*CPU_COLUMNS[:-1], "dev", "batch_size"))
            first = seen.setdefault(key, row)
            if any(first.values.get(figure) != row.values.get(figure) for figure in FIGURES):
                raise BadInput(f"{row.name} has other values on line {first.line}; keep one row")
        except (BadInput, csv.Error) as error:
            raise BadInput(f"{path}, line {row.line}: {error}") from None
        expected.rows.append(row)
    return expected


def _find_start(path: Path, lines: list[str]) -> tuple[Expected, int]:
    """Finds the header, or the first row of a file that has none. What comes before it is a title."""
    stray = None
    for index, line in enumerate(lines):
        if "name" not in line.lower() and not re.search("static|dynamic", line, re.IGNORECASE):
            stray = stray or (index + 1 if _looks_like_a_row(line) else None)
            continue
        for delimiter in _DELIMITERS:
            try:
                cells = [_clean(cell) for cell in _cells(_without_comment(line)[0], delimiter)]
            except csv.Error:
                continue
            columns = _columns(cells)
            is_header = "name" in columns and any(column in FIGURES for column in columns)
            if not is_header and not (len(cells) > 4 and columns[3] in _WORDS["shape"]):
                continue
            if stray:
                raise BadInput(f"{path}, line {stray}: this looks like a row, but {_WHAT_IS_READ}")
            if not is_header:
                return Expected(path, list(CPU_COLUMNS), lines, delimiter), index
            if twice := [column for column in _KNOWN if columns.count(column) > 1]:
                raise BadInput(f"{path}, line {index + 1}: the column {twice[0]} is there twice")
            _refuse_misspelt(columns, f"{path}, line {index + 1}")
            return Expected(path, columns, lines, delimiter), index + 1
        stray = stray or (index + 1 if _looks_like_a_row(line) else None)
    first = next((i for i, line in enumerate(lines) if _without_comment(line)[0].strip()), None)
    if first is None:
        raise BadInput(f"{path} is empty")
    raise BadInput(f"{path}, line {first + 1}: found no header; {_WHAT_IS_READ}")


_WHAT_IS_READ = (
    f"rows come below a header with name and any of {', '.join(FIGURES)}, "
    "or are name,backend,dtype,static|dynamic,default|cpp,speedup"
)


def _looks_like_a_row(line: str) -> bool:
    """Taking such a line for a title would drop an expectation without a word."""
    cells = [
        _clean(cell).strip('"').lower() for cell in re.split(f"[{_DELIMITERS}]", _without_comment(line)[0])
    ]
    return any(
        cell in _STATUSES or cell in _WORDS["wrapper"] or cell in _WORDS["shape"] for cell in cells[1:]
    )


def _refuse_misspelt(columns: list[str], where: str) -> None:
    """An unknown column is passed over, so a slip in the name of a figure would switch its check off."""
    absent = [figure for figure in FIGURES if figure not in columns]
    for column in columns:
        if column not in _KNOWN and (near := difflib.get_close_matches(column, absent, n=1, cutoff=0.85)):
            raise BadInput(f"{where}: unknown column {column!r}. Did you mean {near[0]}?")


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


def _columns(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()).replace("speed_up", "speedup") for cell in cells]


def _values(expected: Expected, cells: list[str]) -> dict[str, Any]:
    columns = expected.columns
    too_many = any(cells[len(columns) :])
    if too_many or (1 < len(cells) < len(columns) and tuple(columns) == CPU_COLUMNS):
        hint = "; a decimal comma needs quotes or semicolons" * (too_many and expected.delimiter == ",")
        raise BadInput(f"it has {len(cells)} cells where {len(columns)} are expected{hint}")
    values: dict[str, Any] = {}
    for column, cell in zip(columns, cells, strict=False):
        cell = cell.removeprefix("'")
        if column in _KNOWN and cell.lower() not in (_EMPTY if column in FIGURES else ("",)):
            values[column] = _value(expected, column, cell)
    if "name" not in values:
        raise BadInput("the name is empty")
    if len(cells) == 1:
        raise BadInput(
            f"{cells[0]!r:.80} is no row: it has no {expected.delimiter!r}. Start a comment with #"
        )
    return values


def _value(expected: Expected, column: str, cell: str) -> Any:
    if column == "accuracy":
        if (word := re.sub(r"[\s-]+", "_", cell.lower())) not in _STATUSES:
            raise unknown("status", cell[:80], _STATUSES.values())
        return _STATUSES[word]
    if column in _WORDS and cell.lower() not in _WORDS[column]:
        raise unknown(column, cell[:80], _WORDS[column])
    if column in FIGURES or column == "batch_size":
        return _number(expected, column, cell)
    return cell if column == "name" else cell.lower()


def _number(expected: Expected, column: str, cell: str) -> float | int:
    whole = column in ("graph_breaks", "batch_size")
    text = cell if whole else cell.lower().removesuffix("x").strip()
    # No ratio reaches a thousand, but a count might.
    if whole and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise BadInput(
            f"{column} {cell!r} may have a decimal comma or a thousands mark; write it with neither"
        )
    if not re.fullmatch(r"\+?(\d{1,18}([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,2})?", text):
        raise BadInput(f"{column} {cell!r:.80} is not a number of 0 or more")
    expected.decimal_comma |= "," in text
    number = float(text.replace(",", "."))
    if whole and not number.is_integer():
        raise BadInput(f"{column} {cell!r} is not a whole number")
    return int(number) if whole else number
