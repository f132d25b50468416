"""What each key costs and saves, from the pairs of setups that differ in that key alone."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from statistics import median

from distbench.common.units import format_size
from distbench.config.keys import short_key
from distbench.results.health import is_emulated
from distbench.results.meshes import ranks_a_batch
from distbench.results.setups import ABSENT, ARMS, TENSOR_PLAN, Setup, show
from distbench.views.report.contents import Contents
from distbench.views.report.standings import EMULATED, Entry, margin_over, only_compiles, place_title

# What distbench or torchrun sets by a key, and so is no second difference.
_FOLLOWERS = {
    "world_size": ("nodes", "threads", "variables.OMP_NUM_THREADS"),
    "threads": ("variables.OMP_NUM_THREADS",),
    "parallel.tensor": (TENSOR_PLAN,),
    "compile.name": ("compile.decompose_mm",),
}
# The other values of a key are held against one of these, or else against the smallest.
_PLAIN_VALUES = (
    *(ABSENT, "null", "fsdp", "none", "stock", "auto", "default", "block"),
    *("synthetic", "train", "learned"),
)


@dataclass
class Cell:
    text: str = "-"
    details: Sequence[str] = ()
    kind: str = ""  # better or worse, if every pair agrees


@dataclass
class Effect:
    """Changing one key from one value to another, in one workload on one number of ranks."""

    title: str
    workloads: tuple[str, str]  # they differ if the key changes the work, as seq_len does
    change: str
    pairs: int = 0
    arms: dict[str, list[tuple[Entry, Entry]]] = field(default_factory=lambda: {arm: [] for arm in ARMS})
    failures: Counter[str] = field(default_factory=Counter)
    batch_ratio: Fraction = Fraction(1)  # by which a degree changes the global batch

    def speed(self, arm: str) -> Cell:
        margins = [margin_over(after, before) for before, after in self.arms[arm]]
        if not margins:
            return Cell()
        ratios, intervals = [m.ratio for m in margins], [m.interval or () for m in margins]
        kinds = Counter("better" if low > 1 else "worse" if high < 1 else "" for low, high in intervals)
        details = _spread(ratios) if len(margins) > 1 else [f"95%: {_span(intervals[0])}"]
        if noisy := kinds[""]:
            details.append(f"{noisy} of {len(margins)} " * (noisy < len(margins)) + "within the noise")
        return Cell(_percent(_middle(ratios)), details, next(iter(kinds)) if len(kinds) == 1 else "")

    def memory(self, arm: str) -> Cell:
        peaks = [(old.memory, new.memory) for old, new in self.arms[arm] if old.memory and new.memory]
        if not peaks:
            return Cell()
        ratios, size = [new / old for old, new in peaks], median(new - old for old, new in peaks)
        # Where the pairs disagree, the median of their bytes may have another sign than that of their ratios.
        details = [] if min(ratios) < 1 < max(ratios) else ["+" * (size > 0) + format_size(size)]
        details += _spread(ratios)
        kind = "better" if max(ratios) < 0.99 else "worse" if min(ratios) > 1.01 else ""
        return Cell(_percent(_middle(ratios)), details, kind)

    def cells(self) -> list[Cell]:
        return [cell for arm in ARMS for cell in (self.speed(arm), self.memory(arm))]

    @property
    def remark(self) -> str:
        said = [f"{what} in {count} of {self.pairs} pair(s)" for what, count in self.failures.items()]
        entries = (entry for pairs in self.arms.values() for pair in pairs for entry in pair)
        said += [EMULATED] * any(is_emulated(entry.setup.settings) for entry in entries)
        if self.batch_ratio != 1:
            said.append(f"the global batch is {self.batch_ratio} as large, on fewer data-parallel ranks")
        return "; ".join(said + ["the work differs"] * (self.workloads[0] != self.workloads[1]))


EFFECT_HEADINGS = [f"{arm} {figure}" for arm in ARMS for figure in ("speed", "peak memory")]


def _middle(ratios: Sequence[float]) -> float:
    """The median, by which a half and a double cancel."""
    return math.exp(median(map(math.log, ratios)))


def _percent(ratio: float) -> str:
    return f"{round(100 * (ratio - 1)):+,}%".replace("+0%", "0%")


def _span(ratios: Sequence[float]) -> str:
    return f"{_percent(min(ratios))} to {_percent(max(ratios))}"


def _spread(ratios: Sequence[float]) -> list[str]:
    return [_span(ratios)] if _percent(min(ratios)) != _percent(max(ratios)) else []


def find_effects(contents: Contents) -> list[Effect]:
    entries: dict[Setup, dict[str, Entry]] = defaultdict(dict)
    units = {}
    for contest in contents.contests:
        for entry in contest.entries:
            entries[entry.setup][entry.arm], units[entry.setup] = entry, contest.unit
    by_model = defaultdict(list)
    for setup in contents.labels:
        if setup.broken or setup in entries:
            by_model[setup.model].append(setup)

    effects: dict[tuple, Effect] = {}
    for key, before, after in (pair for group in by_model.values() for pair in _pairs(group)):
        if before in units and after in units and units[before] != units[after]:
            continue
        workloads = contents.workloads[before], contents.workloads[after]
        ranks = None if key == "world_size" else before.settings.get("world_size")
        old, new = _value(before, key), _value(after, key)
        order = (workloads[0], -(ranks or 0), key, _order(old), _order(new), workloads[1])
        if order not in effects:
            effects[order] = Effect(
                place_title(workloads[0], ranks), workloads, f"{short_key(key)}: {old} to {new}"
            )
        effect = effects[order]
        effect.pairs += 1
        effect.batch_ratio = Fraction(ranks_a_batch(before.settings), ranks_a_batch(after.settings))
        for setup, value in ((before, old), (after, new)):
            if setup.broken:
                effect.failures[f"{value} ended as {setup.status}"] += 1
        for arm, pair in _like_arms(key, entries.get(before, {}), entries.get(after, {})):
            effect.arms[arm].append(pair)
    return [effects[order] for order in sorted(effects)]


def _like_arms(
    key: str, old: dict[str, Entry], new: dict[str, Entry]
) -> Iterator[tuple[str, tuple[Entry, Entry]]]:
    if not only_compiles(key):
        yield from ((arm, (old[arm], new[arm])) for arm in ARMS if arm in old and arm in new)
    elif old and "compiled" in new:  # compile=none has only its eager arm to show
        yield "compiled", (old.get("compiled") or old["eager"], new["compiled"])


def _pairs(setups: Sequence[Setup]) -> Iterator[tuple[str, Setup, Setup]]:
    """Among setups that differ in one key alone, the plainest good one with each other, the plainer first."""
    keys = dict.fromkeys(key for setup in setups for key in setup.facts)
    varying = [key for key in keys if len({setup.facts.get(key, ABSENT) for setup in setups}) > 1]
    for key in varying:
        held = [other for other in varying if other != key and other not in _FOLLOWERS.get(key, ())]
        names_a_file = key.partition(".")[0] in ("data", "model") and key != "model.wrap"
        groups = defaultdict(list)
        for setup in setups:
            digests = None if names_a_file else frozenset(setup.digests.items())
            groups[digests, *(setup.facts.get(other, ABSENT) for other in held)].append(setup)
        for group in (group for group in groups.values() if len(group) > 1):
            places = {setup: _order(_value(setup, key)) for setup in group}
            base = min(group, key=lambda setup: (setup.broken, places[setup]))
            for setup in group:
                if not base.broken and places[setup] != places[base]:
                    yield (key, base, setup) if places[base] < places[setup] else (key, setup, base)


def _value(setup: Setup, key: str) -> str:
    return show(setup.facts.get(key, ABSENT))


@lru_cache(maxsize=4096)
def _order(value: str) -> tuple:
    """Plain values first, and then as people count: 2 before 16, and 2.9.0 before 2.13.0."""
    plainness = _PLAIN_VALUES.index(value) if value in _PLAIN_VALUES else len(_PLAIN_VALUES)
    if re.fullmatch(r"\d+(\.\d+)?(e[-+]\d+)?", value):
        return plainness, float(value), value, value
    return plainness, math.inf, re.sub(r"\d+", lambda digits: digits[0].zfill(20), value), value
