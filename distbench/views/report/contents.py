"""What a report says, as plain text and numbers. The page and the Markdown only lay it out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distbench.common.units import format_size
from distbench.config.keys import Role, short_key
from distbench.results.health import diverging_loss, stalled_steps
from distbench.results.labels import label_setups, varying_keys
from distbench.results.launches import Launch
from distbench.results.meshes import (
    FORCED_BALANCE,
    describe_bytes,
    describe_mesh,
    global_batch,
    has_degrees,
    mark_words,
)
from distbench.results.record import REDUCED_PASS, Bottleneck, Result, Sharding
from distbench.results.setups import Setup, arm_figure, compile_seconds, group_launches, show
from distbench.results.stats import LAUNCH_NOISE
from distbench.views.report.standings import (
    Contest,
    Entry,
    Margin,
    hold_contests,
    name_workloads,
    only_compiles,
)


@dataclass
class Column:
    title: str
    values: list[Any]  # one a setup
    text: Callable[[Any], str] = str
    numeric: bool = True
    brief: bool = True  # whether the Markdown has room for it

    def cell(self, index: int) -> str:
        value = self.values[index]
        return "-" if value is None else self.text(value)


@dataclass
class Contents:
    labels: dict[Setup, str]
    workloads: dict[Setup, str]
    contests: list[Contest]

    @property
    def failures(self) -> list[Setup]:
        return [setup for setup in self.labels if setup.broken]

    @property
    def warning(self) -> str | None:
        """That a winner may yet change, while any launch is running."""
        running = sum(setup.running for setup in self.labels)
        if not running:
            return None
        return f"The contest is not over: {_count(running, 'run')} still running may change what won."

    @property
    def noise_remark(self) -> str | None:
        """That an interval rests on assumed noise, if any does."""
        if not any(margin.assumed for contest in self.contests for margin in contest.margins()):
            return None
        return (
            f"With so few launches, the noise between setups is assumed to be {LAUNCH_NOISE:.0%} or more; "
            "repeats=3 measures it."
        )

    @property
    def headline(self) -> str:
        statuses = Counter[str](result.status for setup in self.labels for result in setup.results)
        total = statuses.total()
        words = {"pass": "passed", "unchecked": "unchecked", "running": "running"}
        counts = [(statuses[status], word) for status, word in words.items()]
        counts.append((total - sum(count for count, _ in counts), "failed"))
        said = ", ".join(f"{count:,} {word}" for count, word in counts if count)
        return f"{_count(total, 'run')} of {_count(len(self.labels), 'setup')}: {said}"


def gather_contents(launches: Sequence[Launch]) -> Contents:
    setups = group_launches(launches)
    labels, workloads = label_setups(setups), name_workloads(setups)
    contests = hold_contests(labels, workloads)
    places: dict[Setup, int] = {}
    for contest in contests:
        for entry in contest.entries:
            places.setdefault(entry.setup, len(places))
    setups.sort(key=lambda setup: (workloads[setup], places.get(setup, len(places))))
    return Contents({setup: labels[setup] for setup in setups}, workloads, contests)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 1000 else f"{rate:.4g}"


def describe(setup: Setup, arm: str | None = None) -> str:
    """The main settings, which a label leaves out unless they vary."""
    asked = setup.settings
    keys = [key for key in Role.SHOWN.keys if key in asked and not (arm == "eager" and only_compiles(key))]
    words = [f"{short_key(key)}={asked[key]}" if "." in key else str(asked[key]) for key in keys]
    batch = f"batch {asked.get('batch_size')} x {asked.get('seq_len')}"
    return ", ".join(["tiny"] * (asked.get("size") == "tiny") + words + mark_words(asked) + [batch])


def _sharding(setup: Setup) -> Sharding | None:
    """Of a launch that has read its mesh from the live model."""
    return next((r.sharding for r in (*setup.good, *setup.results) if r.sharding and r.sharding.axes), None)


def entry_name(entry: Entry) -> str:
    """An eager arm is not named after the keys of the compiled one, and a weaker check is never hidden."""
    words, asides = entry.label.split(" "), []
    if entry.arm == "eager":
        unused = [word for word in words if only_compiles(word.partition("=")[0]) and "=" in word]
        words = [word for word in words if word not in unused]
        if unused and entry.setup.settings.get("compile.name") != "none":
            asides.append(f"timed beside {' '.join(unused)}")
    verdicts = {result.verdict for result in entry.setup.good}
    if "unchecked" in verdicts:
        asides.append("accuracy unchecked")
    elif REDUCED_PASS in verdicts:
        asides.append("reduced check")
    name = ", ".join(filter(None, (" ".join(words), entry.how)))
    return f"{name} ({'; '.join(asides)})" if asides else name


def lead_sentences(contest: Contest) -> list[str]:
    """By how much the winner won, and what to choose if memory is short."""
    winner, leanest = contest.entries[0], contest.leanest
    sentences = [_margin_sentence(winner, margin) for margin in contest.margins()]
    if not sentences:
        sentences.append("Nothing else was timed on this workload and number of ranks.")
    elif winner.memory and leanest and leanest.memory and leanest.memory < 0.99 * winner.memory:
        sentences.append(
            f"Least memory: {entry_name(leanest)}, with {format_size(leanest.memory)} against "
            f"{format_size(winner.memory)}, at {leanest.rate / winner.rate:.0%} of the speed."
        )
    elif winner.memory and leanest:
        nearly = "" if leanest.memory == winner.memory else ", to within 1%"
        sentences.append(f"Least memory: the winner{nearly}, with {format_size(winner.memory)}.")
    return [*sentences, *_mesh_sentences(contest), *_cautions(winner)]


def _mesh_sentences(contest: Contest) -> Iterator[str]:
    """On the same ranks, another mesh has another global batch, which its rate does not show."""
    winner = contest.entries[0].setup
    if has_degrees(winner.settings) and (sharding := _sharding(winner)):
        yield f"The winner's mesh: {describe_mesh(sharding)}."
    settings = [entry.setup.settings for entry in contest.entries]
    sizes = sorted(set(filter(None, map(global_batch, settings))))
    if len(sizes) > 1 and any(map(has_degrees, settings)) and (own := global_batch(winner.settings)):
        yield f"The global batches differ, from {sizes[0]:,} to {sizes[-1]:,} rows. The winner's has {own:,}."
    if winner.settings.get("routing") == "balanced":
        yield f"Caution: these figures are with {FORCED_BALANCE}, which is not the model's own workload."


def limit_sentence(contest: Contest, entry: Entry) -> str:
    """Of an entry that is the fastest under a memory limit."""
    share = entry.rate / contest.entries[0].rate
    speed = "the winner" if entry is contest.entries[0] else f"{share:.0%} of the winner's speed"
    return f"{rate_text(entry.rate)} {contest.unit} ({speed}), with {needed_text(entry)}."


def needed_text(entry: Entry) -> str:
    size, kind = entry.needed or (0, "")
    return f"{format_size(size)} {'reserved' if kind == 'reserved' else 'at its peak'}"


def findings_of(setup: Setup) -> list[tuple[Bottleneck, int]]:
    """Each cause as the first good launch with it put it, and the number of good launches that had it."""
    found: dict[str, list[Result]] = defaultdict(list)
    for result in setup.good:
        for cause in dict.fromkeys(finding.cause for finding in result.findings):
            found[cause].append(result)
    return [(f, len(alike)) for cause, alike in found.items() for f in alike[0].findings if f.cause == cause]


def _cautions(winner: Entry) -> list[str]:
    """What the winner's median hides."""
    launches = winner.setup.good
    stalls = (stalled_steps(arm) for result in launches if (arm := getattr(result, winner.arm)))
    found = (sorted(filter(None, kind)) for kind in (stalls, map(diverging_loss, launches)))
    return [f"Caution: in {len(said)} of {len(launches)} launch(es), {said[-1]}." for said in found if said]


def _margin_sentence(winner: Entry, margin: Margin) -> str:
    over = margin.over
    rival = (
        f"the same setup {over.how}" if over.setup is winner.setup else f"the next setup, {entry_name(over)}"
    )
    if not margin.interval:
        return f"{margin.ratio:.2f}x as fast as {rival}. Too few steps were timed to tell that from noise."
    interval = " (95%: {:.2f} to {:.2f})".format(*margin.interval)
    doubt = "" if margin.clear else " That is within the noise."
    return f"{margin.ratio:.2f}x{interval} as fast as {rival}.{doubt}"


def table_columns(contents: Contents) -> list[Column]:
    """One row a setup, with medians over its launches. Columns without a figure are left out."""
    setups = list(contents.labels)

    def medians(read: Callable[..., Any]) -> list[Any]:
        return [None if setup.broken else setup.median(read) for setup in setups]

    def of_arms(title: str, key: str, text: Callable[[Any], str], brief: bool = False) -> list[Column]:
        return [
            Column(f"{arm} {title}", medians(arm_figure(arm, key)), text, brief=brief)
            for arm in ("eager", "compiled")
        ]

    def of_data(title: str, key: str, text: str, brief: bool = False) -> Column:
        def read(result: Any) -> Any:
            return getattr(result.data, key) if result.data and result.data.examples else None

        return Column(title, medians(read), text.format, brief=brief)

    def of_load(title: str, key: str) -> Column:
        loads = medians(lambda result: getattr(result.expert_load, key, None))
        return Column(title, loads, "{:.2f}x".format, brief=False)

    def speedup_text(figures: tuple[float, Any]) -> str:
        speedup, interval = figures
        return f"{speedup:.2f}x" + (" ({:.2f} to {:.2f})".format(*interval) if interval else "")

    speedups = [(s.speedup, s.speedup_interval) if s.speedup and not s.broken else None for s in setups]
    found = (dict.fromkeys(finding.cause for finding, _ in findings_of(setup)) for setup in setups)
    causes = [", ".join(names).replace("_", " ") or None for names in found]
    by_sequence = any(contest.unit == "sequences/s" for contest in contents.contests)
    split, shardings = any(has_degrees(setup.settings) for setup in setups), list(map(_sharding, setups))
    meshes = [each and describe_mesh(each) for each in shardings]
    traffic = [describe_bytes(each.axis_bytes) if each and each.axis_bytes else None for each in shardings]
    batches = [global_batch(setup.settings) for setup in setups]
    # On a CPU the denominator is a measured rate, so the two kinds of MFU do not share a column.
    measured = [any(r.peak and r.peak.source == "measured" for r in setup.good) for setup in setups]
    mfus = [
        Column(
            column.title + (" (of measured rate)" if kind else ""),
            [value if its == kind else None for value, its in zip(column.values, measured, strict=True)],
            column.text,
            brief=False,
        )
        for column in of_arms("MFU", "mfu", "{:.1%}".format)
        for kind in (False, True)
    ]
    columns = [
        Column("setup", list(contents.labels.values()), numeric=False),
        Column("status", [setup.verdict for setup in setups], numeric=False),
        Column("ranks", [setup.settings.get("world_size") for setup in setups]),
        *([Column("mesh", meshes, numeric=False), Column("global batch", batches)] if split else []),
        *of_arms("tokens/s", "tokens_per_s", rate_text, brief=True),
        *(of_arms("sequences/s", "sequences_per_s", rate_text, brief=True) if by_sequence else []),
        of_data("padding", "padding_share", "{:.1%}", brief=True),
        Column("speed-up (95%)", speedups, speedup_text),
        *of_arms("peak memory", "peak_memory_bytes", format_size, brief=True),
        *of_arms("reserved memory", "reserved_memory_bytes", format_size),
        Column("compression", medians(lambda result: result.compression_ratio), "{:.2f}x".format),
        Column("graph breaks", [setup.graph_breaks for setup in setups]),
        Column("compile time, s", medians(compile_seconds), "{:,.1f}".format),
        *of_arms("step, ms", "step_ms", "{:,.1f}".format),
        *of_arms("first token, ms", "ttft_ms", "{:,.1f}".format, brief=True),
        *of_arms("decode tokens/s", "decode_tokens_per_s", rate_text, brief=True),
        *mfus,
        *([Column("bytes by axis, a rank and step", traffic, numeric=False, brief=False)] if split else []),
        of_load("busiest expert, over an even share", "busiest_expert"),
        of_load("busiest rank, over an even share", "busiest_rank"),
        of_data("labelled tokens", "labelled_share", "{:.1%}"),
        of_data("examples read", "examples", "{:,.0f}"),
        of_data("examples cut", "cut_examples", "{:,.0f}"),
        of_data("examples left out", "left_out_examples", "{:,.0f}"),
        Column(
            "attention", [s.good[0].attention if s.good else None for s in setups], numeric=False, brief=False
        ),
        Column("findings", causes, numeric=False, brief=False),
        Column("launches", [len(setup.launches) for setup in setups]),
        Column("config", [describe(setup) for setup in setups], numeric=False),
    ]
    return [column for column in columns if any(value is not None for value in column.values)]


def accuracy_matrix(contents: Contents) -> tuple[list[str], dict[str, dict[str, list[Setup]]]]:
    """Its columns, and for each workload the setups under each column."""
    varying = set(varying_keys(list(contents.labels))) - {*Role.WORKLOAD.keys}
    keys = [key for key in (*Role.MATRIX.keys, "versions.torch") if key in varying] or ["compile.name"]
    rows: dict[str, dict[str, list[Setup]]] = defaultdict(lambda: defaultdict(list))
    for setup in contents.labels:
        column = " ".join(f"{short_key(key)}={show(setup.facts.get(key))}" for key in keys)
        rows[contents.workloads[setup]][column].append(setup)
    return sorted({column for cells in rows.values() for column in cells}), rows


def matrix_cell(setups: Sequence[Setup]) -> tuple[str, str]:
    """Its kind and its text. The worst setup speaks for the cell."""
    worst = max(setups, key=lambda s: (s.broken, s.running > 0, s.status != "pass", s.verdict != "pass"))
    alike = sum(setup.verdict == worst.verdict for setup in setups)
    text = worst.verdict + (f" ({alike} of {len(setups)})" if alike < len(setups) else "")
    if counts := [count for setup in setups if (count := setup.graph_breaks) is not None]:
        text += f", {'up to ' * (len(set(counts)) > 1)}{_count(max(counts), 'break')}"
    return "failed" if worst.broken else worst.status, text
