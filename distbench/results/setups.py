"""Groups launches into setups. A setup is one config on the same files in one environment."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import geometric_mean, median
from typing import Any

from distbench.config.keys import Role, older_values, what_is_measured
from distbench.results.launches import Launch
from distbench.results.record import GOOD_STATUSES, Result
from distbench.results.stats import launch_interval

Facts = dict[str, Any]  # dotted keys, and values that can be hashed
Read = Callable[[Result], float | None]  # takes one figure from a result

ARMS = ("eager", "compiled")
ABSENT = "(absent)"
RANK_COUNTS = ("world_size", "nodes")  # settings that the launcher gives, and no config holds
TENSOR_PLAN = "model.tensor_plan"  # a setting only of the setups that have parallel.tensor
# A setup's status is the last here that any of its launches has. A wrong answer outweighs a crash.
_MILDEST_FIRST = (
    *("pass", "unchecked", "running", "killed", "timeout", "OOM"),
    *("model_fail_to_load", "eager_fail_to_run", "fail_to_run"),
    *("invalid", "eager_two_runs_differ", "fail_accuracy"),
)
_LEVERS = "recipe_levers"
# Such variables name a place and change from launch to launch.
_PLACE = re.compile(r"(_DIR|_FILE|_PATH|_ID|_VISIBLE_DEVICES)$")


@dataclass(eq=False)
class Setup:
    settings: Facts
    environment: Facts
    launches: list[Launch] = field(default_factory=list)
    digests: Facts = field(default_factory=dict)  # under keys such as digests.data

    @property
    def model(self) -> str:
        return str(self.settings.get("model.hub") or self.launches[0].result.model.name)

    @cached_property
    def facts(self) -> Facts:
        return self.settings | self.environment

    @property
    def results(self) -> list[Result]:
        return [launch.result for launch in self.launches]

    @cached_property
    def good(self) -> list[Result]:
        """Only their figures count: a wrong or unfinished run may well be a fast one."""
        return [result for result in self.results if result.status in GOOD_STATUSES]

    @cached_property
    def worst(self) -> Result:
        """The launch that speaks for the setup's status, so that one failed repeat fails it."""
        return next(iter(self.by_status.values()))[0]

    @cached_property
    def by_status(self) -> dict[str, list[Result]]:
        """The worst status first, and the earliest launch first."""
        groups: dict[str, list[Result]] = {}
        for result in sorted(self.results, key=lambda r: (-_MILDEST_FIRST.index(r.status), r.started or "")):
            groups.setdefault(result.status, []).append(result)
        return groups

    @property
    def failures(self) -> dict[str, list[Result]]:
        return {status: alike for status, alike in self.by_status.items() if status not in GOOD_STATUSES}

    @property
    def status(self) -> str:
        return self.worst.status

    @property
    def verdict(self) -> str:
        """The status as it is shown. One launch with a reduced check makes it that."""
        return max((result.verdict for result in self.by_status[self.status]), key=len)

    @property
    def failed(self) -> bool:
        """As a gate sees it, which cannot pass a launch that is still running. Views ask for `broken`."""
        return self.status not in GOOD_STATUSES

    @property
    def broken(self) -> bool:
        """Whether a launch has ended badly. One that is still running has not."""
        return self.failed and self.status != "running"

    @property
    def running(self) -> int:
        """How many of its launches have not ended."""
        return len(self.by_status.get("running", ()))

    @property
    def cause(self) -> str:
        """Why it failed: one cause for each way in which it did."""
        count = len(self.launches)
        if len(self.failures) > 1:
            return "; ".join(
                f"{status} in {len(alike)} of {count} launches: {failure_cause(alike[0])}"
                for status, alike in self.failures.items()
            )
        share = f"{count - len(self.good)} of {count} launches: " if count > 1 else ""
        return share + failure_cause(self.worst)

    def launches_by_cause(self) -> dict[tuple[str, str], list[Launch]]:
        """The launches that ended badly, by their status and cause, the worst first."""
        groups: dict[tuple[str, str], list[Launch]] = {}
        for launch in sorted(self.launches, key=lambda launch: -_MILDEST_FIRST.index(launch.result.status)):
            if (status := launch.result.status) not in (*GOOD_STATUSES, "running"):
                groups.setdefault((status, failure_cause(launch.result)), []).append(launch)
        return groups

    @property
    def graph_breaks(self) -> int | None:
        """The most in any launch. A launch that failed its accuracy check has still counted them."""
        return max((result.compile.graph_breaks for result in self.results if result.compile), default=None)

    @cached_property
    def speedup(self) -> float | None:
        values = self.values(lambda result: result.speedup)
        return geometric_mean(values) if len(values) > 1 else next(iter(values), None)

    @cached_property
    def speedup_interval(self) -> list[float] | None:
        """Between launches if there are several, else within the one."""
        timed = [result for result in self.good if result.speedup]
        if len(timed) > 1:
            return launch_interval(self.values(lambda result: result.speedup))
        return timed[0].speedup_ci if timed else None

    def values(self, read: Read) -> list[float]:
        return [value for result in self.good if (value := read(result)) is not None]

    def median(self, read: Read) -> float | None:
        values = self.values(read)
        return median(values) if values else None

    def figure(self, read: Read) -> float | None:
        """The median, unless a launch failed."""
        return None if self.failed else self.median(read)

    @cached_property
    def typed(self) -> set[str]:
        """The keys to which the command line gave a value other than `auto`."""
        words = {word for result in self.results for word in result.arguments}
        pairs = (word.lstrip("+-").partition("=") for word in words)
        return {name for name, _, value in pairs if value != "auto"}

    def shown(self, name: str) -> str | None:
        """The value, in lower case, of a key as a label spells it: `ddp` for `parallel`."""
        keys = (name, f"{name}.name", f"versions.{name}", f"variables.{name}")
        return next((show(self.facts[key]).lower() for key in keys if key in self.facts), None)

    def unresolved(self, key: str) -> bool:
        return self.settings.get(key) in (None, "auto")


def workload_settings(settings: Facts) -> Facts:
    """Those that say what work is done, and not how."""
    names = (*Role.WORKLOAD.keys, settings.get("task"))  # generate.* counts only in that task
    groups = tuple(f"{name}." for name in names)
    return {key: value for key, value in settings.items() if f"{key}.".startswith(groups)}


def failure_cause(result: Result) -> str:
    if error := result.error:
        where = [] if error.rank is None else [f"rank {error.rank}"]
        where += [f"while {error.phase}"] if error.phase else []
        return f"{', '.join(where)}: {error.message}" if where else error.message
    if result.status == "running":
        return "it has not finished, or died without a word"
    accuracy = result.accuracy
    if accuracy and (worst := accuracy.worst):
        error_size, allowance = (
            "not finite" if v is None else f"{v:.2e}" for v in (worst.error, worst.allowance)
        )
        fault = f"; at fault: {accuracy.stage}" if accuracy.stage else ""
        return f"{worst.tensor} ({worst.arm}): error {error_size}, allowed {allowance}{fault}"
    return "; ".join(accuracy.notes if accuracy else ()) or "no cause was recorded"


def arm_figure(arm: str, key: str) -> Callable[[Result], Any]:
    return lambda result: getattr(getattr(result, arm), key, None)


def compile_seconds(result: Result) -> float | None:
    return result.compile.seconds if result.compile else None


def group_launches(launches: Iterable[Launch]) -> list[Setup]:
    setups: dict[tuple, Setup] = {}
    seen = set()
    for launch in launches:
        result = launch.result
        settings, environment = _settings(result), _environment(result)
        digests = flatten(result.digests, "digests.")
        release = environment | {_LEVERS: _levers_offered(result)}
        key = tuple(frozenset(facts.items()) for facts in (settings, release, digests))
        # A copy of a launch is no repeat: it would make the noise look like zero.
        identity = (key, launch_identity(result))
        if identity not in seen:
            seen.add(identity)
            setups.setdefault(key, Setup(settings, environment, [], digests)).launches.append(launch)
    return _absorb_early_failures(_name_recipes(_absorb_undigested(setups)))


def _levers_offered(result: Result) -> int:
    """The same keys ask for every lever of their release, so two releases' tuned runs are no repeats."""
    tuned = result.config.get("recipe") == "tuned"
    return len(set(result.config.get("tuned") or ()) - {"others"}) if tuned else 0


def _name_recipes(setups: list[Setup]) -> list[Setup]:
    """Gives the number of levers to the setups that nothing else would tell apart."""
    alike = defaultdict(list)
    for setup in setups:
        if _levers_offered(setup.results[0]):
            alike[frozenset((setup.settings | setup.environment).items())].append(setup)
    for group in alike.values():
        counts = {setup: _levers_offered(setup.results[0]) for setup in group}
        for setup in group if len(set(counts.values())) > 1 else ():
            setup.environment[_LEVERS] = counts[setup]
    return setups


def launch_identity(result: Result) -> tuple:
    """Equal for the copies of one launch."""
    figures = tuple(
        (arm.step_ms, arm.peak_memory_bytes, *arm.samples_ms, *arm.losses) for arm in result.arms().values()
    )
    return result.status, result.started, result.seconds, figures, repr((result.compile, result.owner))


def _absorb_undigested(setups: dict[tuple, Setup]) -> list[Setup]:
    """A repeat without digests failed early or is of an older release, and belongs with the others."""
    digested = defaultdict(list)
    for key, setup in setups.items():
        if setup.digests:
            digested[key[:2]].append(setup)
    kept = []
    for key, setup in setups.items():
        if not setup.digests and len(hosts := digested[key[:2]]) == 1:
            hosts[0].launches += setup.launches
        else:
            kept.append(setup)
    return kept


def _absorb_early_failures(setups: list[Setup]) -> list[Setup]:
    """A repeat that failed before it had resolved its config belongs with those that got further."""
    early = {s for s in setups if not s.good and any(map(s.unresolved, Role.RESOLVED_LATE.keys))}
    if not early:
        return setups

    def rest(setup: Setup) -> frozenset:
        return frozenset(item for item in setup.settings.items() if item[0] not in Role.RESOLVED_LATE.keys)

    loaded = defaultdict(list)
    for setup in setups:
        if setup not in early:
            loaded[rest(setup)].append(setup)
    kept = []
    for setup in setups:
        hosts = [s for s in loaded[rest(setup)] if _agrees(setup, s)] if setup in early else []
        if len(hosts) == 1:
            hosts[0].launches += setup.launches
        else:
            kept.append(setup)
    return kept


def _agrees(early: Setup, loaded: Setup) -> bool:
    if any(early.settings.get(key) == "auto" for key in loaded.typed):  # the other asked for a value
        return False
    return all(value in (None, "auto", loaded.facts.get(key)) for key, value in early.facts.items())


def flatten(values: dict[str, Any], prefix: str = "") -> Facts:
    flat: Facts = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = _as_typed(value) if isinstance(value, list) else value
    return flat


def _as_typed(items: list) -> str:
    return f"[{','.join(map(show, items))}]"


def _settings(result: Result) -> Facts:
    """What a launch asked for. One of an older release gets the older value of each key added since."""
    ranks = {key: result.environment.get(key) for key in RANK_COUNTS}
    if ranks["world_size"] is None and result.sharding:
        ranks["world_size"] = result.sharding.world_size
    asked = flatten(what_is_measured(result.config) | ranks) | {"model.name": result.model.name}
    if "parallel.tensor" in asked:  # a plan is one setting, so a pattern that only one side has is a change
        styles = {key: asked.pop(key) for key in list(asked) if key.startswith(f"{TENSOR_PLAN}.")}
        pairs = (f"{key.removeprefix(f'{TENSOR_PLAN}.')}:{style}" for key, style in styles.items())
        asked[TENSOR_PLAN] = f"{{{','.join(pairs)}}}"
    return asked | flatten(older_values()) | asked  # the keys of every release come first


def _environment(result: Result) -> Facts:
    known = result.environment
    devices = known.get("devices")
    names = ("versions", "variables", "threads", "backend", "tf32")
    kept: Facts = {key: known[key] for key in names if key in known}
    if isinstance(devices, list):
        kept["devices"] = " + ".join(sorted(set(map(str, devices))))
    return {key: value for key, value in flatten(kept).items() if not _PLACE.search(key)}


def show(value: object) -> str:
    """A value as it is typed on the command line."""
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
