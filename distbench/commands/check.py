"""`distbench check RESULTS... --expected FILE.csv`: results against stored expectations."""

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from distbench.common.console import one_line, print_lines
from distbench.common.textfile import encode_like
from distbench.config.command_line import Parser
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput
from distbench.gates.expectations import EXIT_CODES, IMPROVED, UNLISTED, check
from distbench.gates.expected import Expected, blank_expected, read_expected
from distbench.gates.update import update
from distbench.results.labels import label_setups
from distbench.results.launches import find_launches
from distbench.results.setups import Setup, group_launches
from distbench.results.store import write_atomically

_MOST_IGNORED = 50


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        "check",
        "Holds results against an expected file in one of the formats of PyTorch's benchmark harness.",
        "exit codes: 0 as expected or better, 1 a failure or a missing result, 2 bad input, 3 inconclusive",
    )
    parser.add_argument(
        "results", nargs="+", metavar="RESULTS", help="run folders, sweep folders, result.json"
    )
    parser.add_argument("--expected", required=True, metavar="FILE.csv")
    parser.add_argument("--update", action="store_true", help="record the results in the file, or create it")
    parser.add_percentage("--tolerance", 0.05, "how far a speed-up may fall short")
    return parser.parse_intermixed_args(arguments)


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    path = Path(options.expected).expanduser()
    is_blank = not os.path.exists(path) or (os.path.isfile(path) and os.path.getsize(path) == 0)
    expected = blank_expected(path) if options.update and is_blank else read_expected(path)
    if not expected.rows and not options.update:
        raise BadInput(f"{path} has no rows, so it would check nothing; --update fills it")
    labels = label_setups(group_launches(find_launches(options.results)))
    return _update(expected, labels) if options.update else _check(expected, labels, options.tolerance)


def _check(expected: Expected, labels: dict[Setup, str], tolerance: float) -> int:
    order = list(EXIT_CODES)
    outcomes = sorted(check(expected, labels, tolerance), key=lambda outcome: -order.index(outcome.verdict))
    totals = Counter(outcome.verdict for outcome in outcomes)
    lines = [f"{o.verdict:<17}{o.name}: {'; '.join(map(one_line, o.details))}" for o in outcomes]
    lines += _reading(expected)
    lines += ["", ", ".join(f"{totals[verdict]} {verdict}" for verdict in order if totals[verdict])]
    if totals[IMPROVED] or totals[UNLISTED]:
        lines.append(f"--update records the results in {expected.path}")
    print_lines(lines)
    return EXIT_CODES[outcomes[-1].verdict]


def _reading(expected: Expected) -> list[str]:
    """How the file was read, where it was not simply row by row."""
    lines = [f"{'ignored':<17}{one_line(part)}" for part in expected.ignored[:_MOST_IGNORED]]
    if more := expected.ignored[_MOST_IGNORED:]:
        lines.append(f"{'ignored':<17}{len(more):,} more lines")
    implied = [
        f"{column}={value}"
        for column, value in expected.scope.items()
        if any(column not in row.values for row in expected.rows if row.line)
    ]
    if implied:
        lines.append(f"{'assumed':<17}{' and '.join(implied)}, from the name or format of {expected.path}")
    return lines


def _update(expected: Expected, labels: dict[Setup, str]) -> int:
    done, refused = update(expected, labels)
    changed = sum(row.changed for row in expected.rows)
    if changed:
        target = Path(os.path.realpath(expected.path))  # a link stays a link
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            mode = target.stat().st_mode if target.exists() else None
            write_atomically(target, encode_like(target, expected.text()))
            if mode:
                target.chmod(mode)
        except OSError as error:
            raise BadInput(f"cannot write {expected.path}: {error.strerror}") from None
    summary = f"{changed} row(s) written to {expected.path}" if changed else f"{expected.path} is unchanged"
    print_lines([*done, *(f"not recorded: {reason}" for reason in refused), *_reading(expected), summary])
    return EXIT_FAILED if refused else EXIT_GOOD
