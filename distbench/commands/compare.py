"""`distbench compare BASE NEW`: did this upgrade hurt?"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from distbench.common.console import CommandParser, one_line, percentage, print_lines
from distbench.common.units import format_size
from distbench.errors import EXIT_FAILED, EXIT_GOOD, EXIT_INCONCLUSIVE, unknown
from distbench.gates.findings import (
    FAILED,
    IMPROVED,
    INCONCLUSIVE,
    MISSING,
    NOT_COMPARABLE,
    REGRESSED,
    UNCHANGED,
    WORST_FIRST,
    Finding,
    Rules,
    worst,
)
from distbench.gates.pairing import pair_setups
from distbench.gates.verdicts import ASPECTS, Judgement, judge
from distbench.gates.work import FOUND, is_among
from distbench.results.finding import Launch, find_sides
from distbench.results.setups import Setup, group_launches, label_setups, short_key, show

_MOST_NOTE_CHARACTERS = 1000  # room for the causes of several kinds of failure


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    across = tuple(key.strip() for keys in options.across for key in keys.split(",") if key.strip())
    rules = Rules(
        options.tolerance, options.memory_tolerance, options.compile_tolerance, options.noise, across
    )
    judgements = compare(*find_sides(options.base, options.new), rules)
    labels = _labels(judgements)
    if options.json:
        print(json.dumps(_as_json(judgements, labels)))
    else:
        print_lines(_lines(judgements, labels))
    return exit_code(judgements)


def _parser() -> argparse.ArgumentParser:
    parser = CommandParser(
        "compare",
        "Pairs two sets of results, and judges speed, memory, compile time, graph breaks and accuracy.",
        "exit codes: 0 no regression, 1 a regression or a failed or missing result, 2 bad input, "
        "3 inconclusive or not comparable",
    )
    parser.add_argument("base", metavar="BASE", help="a run folder, a sweep folder or a result.json")
    parser.add_argument("new", metavar="NEW", help="likewise")
    parser.add_argument("--json", action="store_true", help="print JSON and no text")
    for flag, default, summary in (
        ("--tolerance", Rules.speed_tolerance, "the change in speed that counts as none"),
        ("--memory-tolerance", Rules.memory_tolerance, "likewise for peak memory"),
        ("--compile-tolerance", Rules.compile_tolerance, "likewise for compile time"),
        ("--noise", Rules.noise, "how much launches differ, where there are no repeats to show it"),
    ):
        text = f"{summary} (default: {100 * default:g})"
        parser.add_argument(flag, type=percentage, default=default, metavar="PERCENT", help=text)
    parser.add_argument(
        "--across",
        action="append",
        default=[],
        metavar="KEY,...",
        help="judge pairs that differ in these keys",
    )
    return parser


def compare(base: Sequence[Launch], new: Sequence[Launch], rules: Rules) -> list[Judgement]:
    """The worst comes last, where a terminal leaves it in sight."""
    sides = group_launches(base), group_launches(new)
    if rules.across:
        keys = {key for side in sides for setup in side for key in setup.facts | setup.digests} | set(FOUND)
        for name in rules.across:
            if not any(is_among(key, [name]) for key in keys):
                raise unknown("key", name, map(short_key, keys), most=10)
    judgements = [judge(pair, rules) for pair in pair_setups(*sides, rules.across)]
    return sorted(judgements, key=lambda judgement: -WORST_FIRST.index(judgement.verdict))


def exit_code(judgements: Sequence[Judgement]) -> int:
    seen = {judgement.verdict for judgement in judgements}
    if seen & {MISSING, FAILED, REGRESSED}:
        return EXIT_FAILED
    # A point that fails on both sides is no news, but a comparison of nothing else has shown nothing.
    if seen & {INCONCLUSIVE, NOT_COMPARABLE} or not seen & {
        UNCHANGED,
        IMPROVED,
    }:
        return EXIT_INCONCLUSIVE
    return EXIT_GOOD


def _labels(judgements: Sequence[Judgement]) -> list[str]:
    pairs = [judgement.pair for judgement in judgements]
    labels = label_setups(list(dict.fromkeys(pair.base for pair in pairs if pair.base)))
    labels |= label_setups([pair.new for pair in pairs if pair.new])
    shared = Counter(pair.base for pair in pairs)
    named = (pair.base if pair.base and shared[pair.base] == 1 else pair.new for pair in pairs)
    return [labels[setup] for setup in named if setup]


def _as_json(judgements: Sequence[Judgement], labels: Sequence[str]) -> dict[str, Any]:
    def paths(setup: Setup | None) -> list[str]:
        return [str(launch.path) for launch in setup.launches] if setup else []

    pairs = [
        {
            "name": label,
            "verdict": judgement.verdict,
            "verdicts": {aspect: judgement.on(aspect) for aspect in ASPECTS},
            "findings": [vars(finding) for finding in judgement.findings],
            "config_differences": judgement.config_differences,
            "environment_differences": judgement.environment_differences,
            "base": paths(judgement.pair.base),
            "new": paths(judgement.pair.new),
        }
        for judgement, label in zip(judgements, labels, strict=True)
    ]
    verdict = worst(judgement.verdict for judgement in judgements)
    return {"verdict": verdict, "exit_code": exit_code(judgements), "pairs": pairs}


def _lines(judgements: Sequence[Judgement], labels: Sequence[str]) -> Iterator[str]:
    changes = [_changes(judgement) for judgement in judgements]
    paired = [c for c, j in zip(changes, judgements, strict=True) if j.pair.base and j.pair.new]
    counts = Counter(change for each in paired for change in each)
    everywhere = [change for change, count in counts.items() if count == len(paired)]
    if everywhere:
        yield from ("BASE -> NEW", *(f"  {change}" for change in everywhere), "")
    for judgement, label, changed in zip(judgements, labels, changes, strict=True):
        base, new = judgement.pair.base, judgement.pair.new
        if base and new:
            yield f"{judgement.verdict}: {label} (launches: {len(base.launches)} -> {len(new.launches)})"
        elif base:
            yield f"missing: {label}; NEW has nothing like {base.launches[0].path}"
        elif new:
            failure = f"; only in NEW, {new.status}: {one_line(new.cause)}" if new.failed else ""
            yield f"{judgement.verdict}: {label}{failure}"
        yield from (f"  {change}" for change in changed if counts[change] < len(paired))
        yield from _finding_lines(judgement)
        yield ""
    totals = Counter(judgement.verdict for judgement in judgements)
    yield ", ".join(f"{totals[verdict]} {verdict}" for verdict in WORST_FIRST if totals[verdict])


def _changes(judgement: Judgement) -> list[str]:
    changed = judgement.config_differences | judgement.environment_differences
    return [f"{short_key(key)}: {show(old)} -> {show(new)}" for key, (old, new) in changed.items()]


def _finding_lines(judgement: Judgement) -> Iterator[str]:
    for finding in judgement.findings:
        change = "" if finding.change is None else f"  {finding.change:+.1%}"
        if finding.interval:
            change += " ({:.0%}: {:+.1%} to {:+.1%})".format(finding.confidence, *finding.interval)
        values = f"{_value(finding.base, finding)} -> {_value(finding.new, finding)}"
        aside = "" if finding.gates else "  (does not count)"
        yield f"  {finding.verdict:<15} {finding.figure:<22} {values}{change}{aside}"
    if judgement.pair.base and judgement.pair.new:
        absent = [aspect.replace("_", " ") for aspect in ASPECTS if not judgement.on(aspect)]
        if absent:
            yield f"  {'not measured':<15} {', '.join(absent)}"
    notes: dict[str, list[str]] = {}
    for finding in judgement.findings:
        if finding.note:
            notes.setdefault(finding.note, []).append(finding.figure)
    for note, figures in notes.items():
        text = one_line(note, _MOST_NOTE_CHARACTERS)
        yield f"  - {figures[0]}: {text}" if len(figures) == 1 else f"  - {text}"


def _value(value: Any, finding: Finding) -> str:
    if value is None:
        return "-"
    if finding.unit == "bytes":
        return format_size(value)
    return f"{value:,.2f} {finding.unit}" if finding.unit else str(value)
