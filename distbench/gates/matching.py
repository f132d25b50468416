"""Finds the setups that each row of an expected file holds for."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from distbench.gates.columns import SELECTORS
from distbench.gates.expected import Expected, Row
from distbench.results.meshes import PLAIN, marks
from distbench.results.setups import Setup
from distbench.results.upstream import selectors_of


@dataclass(frozen=True)
class Match:
    row: Row
    setups: list[Setup]
    others: dict[Setup, dict[str, str]]  # those of its name that are other work, with their differences


def match_rows(expected: Expected, labels: dict[Setup, str]) -> list[Match]:
    """A model of ours stands in for a torchbench name only if no result has that name itself."""
    exact, folded, by_model, by_alias = (defaultdict[str, list[Setup]](list) for _ in range(4))
    for setup, label in labels.items():
        own = {label, setup.model, setup.settings["model.name"]}
        for name in own:
            exact[name].append(setup)
        for name in set(map(_fold, own)):
            folded[name].append(setup)
        by_model[_fold(setup.model)].append(setup)
        if alias := setup.settings.get("model.torchbench"):
            by_alias[_fold(alias)].append(setup)

    @cache
    def by_value(model: str, key: str) -> dict[str | None, set[Setup]]:
        groups = defaultdict(set)
        for setup in by_model.get(model) or by_alias[model]:
            groups[setup.shown(key)].add(setup)
        return groups

    places = {setup: place for place, setup in enumerate(labels)}
    row_names = {_fold(row.name) for row in expected.rows}
    without_own_row = {setup for setup, label in labels.items() if _fold(label) not in row_names}
    matches = []
    for row in expected.rows:
        named = exact.get(row.name) or folded.get(_fold(row.name)) or []
        model, *words = row.name.split()
        model, pairs = _fold(model), [word.partition("=") for word in words]
        # A label names only what varied when it was written, so a row may spell out more or fewer keys.
        if pairs:
            groups = [by_value(model, key)[value.lower()] for key, _, value in pairs]
            groups += [without_own_row] if named else []
            alike = set.intersection(*sorted(groups, key=len))
            named = sorted(alike.union(named), key=places.__getitem__)
        elif not named:
            named = by_model.get(model) or by_alias[model]
        # What a row's name says of its task or device counts before what the file's name says.
        spelled = {"dev" if key == "device" else key for key, _, _ in pairs}
        scope = {column: value for column, value in expected.scope.items() if column not in spelled}
        matches.append(_narrow(row, named, scope | row.values, spelled))
    return matches


def mismatches(wanted: dict[str, Any], setup: Setup) -> dict[str, str]:
    """Each column in which the setup is other work than is wanted, in words."""
    found = selectors_of(setup)
    if wanted.get("task") == "inference" and found["task"] != "train":
        found["task"] = "inference"
    return {
        column: f"{column} {found[column]}, not {wanted[column]}"
        for column in SELECTORS
        if column in wanted and found[column] not in (None, wanted[column])
    }


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def _unnamed_marks(setup: Setup, spelled: set[str]) -> dict[str, str]:
    """A mesh has graphs and a speed-up of its own, so it neither meets nor updates the row of a plain run."""
    unnamed = {key: value for key, value in marks(setup.settings).items() if key not in spelled}
    return {key: f"{key} {value}, not {PLAIN[key]}" for key, value in unnamed.items()}


def _narrow(row: Row, named: list[Setup], wanted: dict[str, Any], spelled: set[str]) -> Match:
    """The selecting columns and the degrees must agree. `batch_size` only chooses among several."""
    apart = {setup: mismatches(wanted, setup) | _unnamed_marks(setup, spelled) for setup in named}
    setups = [setup for setup in named if not apart[setup]]
    if "batch_size" in wanted:
        setups = [s for s in setups if s.settings.get("batch_size") in (None, wanted["batch_size"])] or setups
    return Match(row, setups, {setup: reasons for setup, reasons in apart.items() if reasons})
