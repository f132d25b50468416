"""`distbench report RESULTS... --out DIR`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from distbench.common.console import print_lines
from distbench.common.textfile import writing_to
from distbench.config.command_line import Parser
from distbench.errors import EXIT_GOOD
from distbench.results.launches import find_launches
from distbench.results.store import write_atomically
from distbench.results.upstream import upstream_csvs
from distbench.views.report.contents import gather_contents
from distbench.views.report.markdown import render_markdown
from distbench.views.report.page import render_page


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        "report",
        "Writes report.html, report.md, accuracy.csv and performance.csv.",
        "exit codes: 0 written, even if it reports failures; 2 bad input",
    )
    parser.add_argument(
        "results", nargs="+", metavar="RESULTS", help="run folders, sweep folders, result.json"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the four files")
    return parser.parse_intermixed_args(arguments)


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    contents = gather_contents(find_launches(options.results))
    files = {"report.html": render_page(contents), "report.md": render_markdown(contents)}
    files |= upstream_csvs(contents.labels)
    folder = Path(options.out).expanduser()
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            # A file name that is not UTF-8 reaches here as characters that cannot be written.
            write_atomically(folder / name, text.encode("utf-8", "replace").decode())
    print_lines([contents.headline, *(str(folder / name) for name in files)])
    return EXIT_GOOD
