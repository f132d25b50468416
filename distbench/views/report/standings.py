"""Which setups did the same work, which of them won, and how they scale."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from distbench.config.keys import Role
from distbench.results.health import is_emulated
from distbench.results.labels import label_setups, telling_digests
from distbench.results.record import Result
from distbench.results.setups import ARMS, RANK_COUNTS, Facts, Setup, arm_figure, workload_settings
from distbench.results.stats import assumed_noise, launch_ratio

EMULATED = "float8 on a CPU, whose speed means nothing"


def only_compiles(key: str) -> bool:
    """Whether a key says how to compile, and so means nothing to the eager arm."""
    return key.partition(".")[0] == "compile" and key not in Role.WORKLOAD.keys


def place_title(workload: str, ranks: int | None) -> str:
    return f"{workload}, {ranks} rank{'s' * (ranks != 1)}" if ranks else workload


@dataclass(eq=False)
class Entry:
    """One arm of one setup."""

    setup: Setup
    label: str
    arm: str
    rates: list[float]  # one a launch
    rate: float
    memory: float | None
    best_trade_off: bool = False

    @property
    def how(self) -> str:
        backend = self.setup.settings.get("compile.name")
        how = "eager" if self.arm == "eager" else f"compiled with {backend}"
        return f"{how} ({EMULATED})" if is_emulated(self.setup.settings) else how

    @cached_property
    def noise(self) -> float:
        return assumed_noise(getattr(result, self.arm) for result in self.setup.good)

    def figure(self, key: str) -> float | None:
        """The median of one of the arm's fields."""
        return self.setup.median(arm_figure(self.arm, key))

    @cached_property
    def needed(self) -> tuple[float, str] | None:
        """What a memory limit must allow, and which figure that is. It is the worst launch's."""
        for kind in ("reserved", "peak"):
            if sizes := self.setup.values(arm_figure(self.arm, f"{kind}_memory_bytes")):
                return max(sizes), kind
        return None

    def repeats(self, other: "Entry") -> bool:
        """Whether both are eager arms of setups that differ only in how they compile."""
        ours, theirs = self.setup.facts, other.setup.facts
        return (
            self.arm == other.arm == "eager"
            and all(only_compiles(key) for key, _ in ours.items() ^ theirs.items())
            and self.setup.good[0].levers == other.setup.good[0].levers
        )


@dataclass
class Margin:
    over: Entry
    ratio: float
    interval: Sequence[float] | None
    assumed: bool = False  # there were too few launches to measure the noise

    @property
    def clear(self) -> bool:
        return self.interval is not None and self.interval[0] > 1


def margin_over(entry: Entry, other: Entry) -> Margin:
    """The ratio of the medians of two setups, with a 95% interval between their launches."""
    ratio = launch_ratio(other.rates, entry.rates, max(entry.noise, other.noise))
    ahead = entry.rate / other.rate
    return Margin(other, ahead, [ahead * end / ratio.value for end in (ratio.low, ratio.high)], ratio.assumed)


@dataclass
class Contest:
    """One workload on one number of ranks."""

    workload: str
    world_size: int | None
    unit: str
    entries: list[Entry]  # the fastest first

    @property
    def title(self) -> str:
        return place_title(self.workload, self.world_size)

    @property
    def leanest(self) -> Entry | None:
        return min((e for e in self.entries if e.memory), key=lambda entry: entry.memory or 0, default=None)

    def under_limits(self) -> list[Entry]:
        """The entries that are the fastest under some memory limit. Each needs less than the one before."""
        kept, least = [], math.inf
        for entry in self.entries:
            if entry.needed and entry.needed[0] < least:
                kept.append(entry)
                least = entry.needed[0]
        return kept

    def margins(self) -> list[Margin]:
        """Over the next best setup, and over the winner's own other arm."""
        winner, *rest = self.entries
        rival = next((e for e in rest if e.setup is not winner.setup and not e.repeats(winner)), None)
        twin = next((entry for entry in rest if entry.setup is winner.setup), None)
        margins = [margin_over(winner, rival)] if rival else []
        if twin:
            lead, interval = winner.setup.speedup, winner.setup.speedup_interval
            if lead and winner.arm == "eager":
                lead, interval = 1 / lead, interval and [1 / interval[1], 1 / interval[0]]
            margins.append(Margin(twin, lead or winner.rate / twin.rate, interval))
        return margins


def name_workloads(setups: Sequence[Setup]) -> dict[Setup, str]:
    """Two setups get the same name exactly if they did the same work."""
    asked_alike: dict[frozenset, tuple[Facts, list[Setup]]] = {}
    for setup in setups:
        work = workload_settings(setup.settings)
        asked_alike.setdefault(frozenset(work.items()), (work, []))[1].append(setup)
    stand_ins: dict[tuple, Setup] = {}
    of_setup = {}
    for asked, (work, group) in asked_alike.items():
        for setup, digests in telling_digests(group).items():  # a file may have changed under its name
            stand_in = Setup(work, {}, setup.launches, digests)
            of_setup[setup] = stand_ins.setdefault((asked, frozenset(digests.items())), stand_in)
    titles = {}
    for stand_in, label in label_setups(list(stand_ins.values())).items():
        always = (key for key in ("size", "task", "seq_len") if f" {key}=" not in label)
        values = {key: stand_in.settings.get(key) for key in always}
        titles[stand_in] = " ".join(
            [label, *(f"{k}={v}" for k, v in values.items() if v not in (None, "full"))]
        )
    return {setup: titles[stand_in] for setup, stand_in in of_setup.items()}


def hold_contests(labels: dict[Setup, str], workloads: dict[Setup, str]) -> list[Contest]:
    """A setup with a failed launch does not take part, however fast its other launches were."""
    timed = [s for s in labels if not s.broken and any(map(_has_rate, s.good))]
    without_tokens = {
        workloads[s] for s in timed for r in s.good for arm in r.arms().values() if not arm.tokens_per_s
    }
    contests: dict[tuple, Contest] = {}
    for setup in timed:
        workload, size = workloads[setup], setup.settings.get("world_size")
        counted = "sequences" if workload in without_tokens else "tokens"
        for arm in ARMS:
            read = arm_figure(arm, f"{counted}_per_s")
            if rate := setup.median(read):
                memory = setup.median(arm_figure(arm, "peak_memory_bytes"))
                contest = contests.setdefault((workload, size), Contest(workload, size, f"{counted}/s", []))
                contest.entries.append(Entry(setup, labels[setup], arm, setup.values(read), rate, memory))
    for contest in contests.values():
        contest.entries.sort(key=lambda entry: (-entry.rate, entry.memory or 0))
        mark_best_trade_offs(contest.entries)
    return sorted(contests.values(), key=lambda contest: (contest.workload, -(contest.world_size or 0)))


def _has_rate(result: Result) -> bool:
    return any(arm.tokens_per_s or arm.sequences_per_s for arm in result.arms().values())


def mark_best_trade_offs(fastest_first: Sequence[Entry]) -> None:
    """Marks the entries that no other beats in one of speed and memory without losing in the other."""
    last: tuple[float, float] | None = None  # the rate and memory of the last one marked
    for entry in fastest_first:
        if entry.memory is None:
            continue
        if last is None or entry.memory < last[1] or (entry.rate, entry.memory) == last:
            entry.best_trade_off, last = True, (entry.rate, entry.memory)


def scaling_curves(contests: Sequence[Contest]) -> list[dict[str, list[tuple[Contest, Entry]]]]:
    """For setups that differ only in their number of ranks, the curve of each arm, the fewest ranks first."""
    families: dict[tuple, dict[str, dict[int, tuple[Contest, Entry]]]] = defaultdict(dict)
    for contest in contests:
        for entry in contest.entries if contest.world_size else ():
            same = frozenset(item for item in entry.setup.facts.items() if not _follows_ranks(item[0]))
            curve = families[contest.workload, same].setdefault(entry.arm, {})
            curve.setdefault(contest.world_size or 0, (contest, entry))
    curves = (
        {arm: [curve[ranks] for ranks in sorted(curve)] for arm, curve in family.items() if len(curve) > 1}
        for family in families.values()
    )
    return [family for family in curves if family]


def scaling_gaps(setups: Sequence[Setup]) -> list[Setup]:
    """The setups without figures that were also asked for on another number of ranks."""
    families = defaultdict(list)
    late = {*Role.RESOLVED_LATE.keys}  # an early failure has resolved none of them
    for setup in setups:
        families[frozenset(item for item in setup.settings.items() if item[0] not in late)].append(setup)
    return [
        setup
        for family in families.values()
        if len({setup.settings.get("world_size") for setup in family} - {None}) > 1
        for setup in family
        if setup.broken or not setup.good
    ]


@cache
def _follows_ranks(key: str) -> bool:
    """torchrun itself sets threads and variables by the number of ranks."""
    return key in (*RANK_COUNTS, "threads") or key.startswith("variables.")
