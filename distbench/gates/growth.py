"""Says where a slower step's time went, from the profiles and the bottlenecks of a pair. It never gates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from distbench.config.keys import Role, is_among, short_key
from distbench.gates.findings import INCONCLUSIVE, NOT_COMPARABLE, REGRESSED, Finding, Rules
from distbench.gates.work import other_hardware, other_work, step_tokens
from distbench.results.record import STEP_PARTS, Bottleneck, StepProfile
from distbench.results.setups import ARMS, Setup
from distbench.results.stats import assumed_noise, launch_ratio

# What every release's profile has. Unlike the parts, they overlap: communication lies inside the others.
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "exposed_communication": "exposed communication (within the passes)",
}
_LEAST_GROWTH = 0.02  # of BASE's traced step
_CONFIDENCE = 0.99  # since each of several parts is a chance of a false alarm


@dataclass(frozen=True)
class Growth:
    """One arm's traced step on both sides. Each pair of figures is BASE's median and NEW's."""

    arm: str
    summary: str
    grew: list[str] = field(default_factory=list)  # the parts that clearly did, the most first
    step_ms: tuple[float, float] | None = None
    parts_ms: dict[str, tuple[float, float]] = field(default_factory=dict)


def explain_growth(base: Setup, new: Setup, findings: Sequence[Finding], rules: Rules) -> Iterator[Growth]:
    """One for each arm that has profiles on both sides, if its speed is worse or in doubt, or a part grew."""
    for arm in ARMS:
        speeds = [finding for finding in findings if finding.gates and _arm_timed(finding) == arm]
        suspect = any(finding.verdict in (REGRESSED, INCONCLUSIVE, NOT_COMPARABLE) for finding in speeds)
        before, after = _profiles(base, arm), _profiles(new, arm)
        if not before or not after:
            continue
        if keys := _obstacles(base, new, arm, rules):
            if suspect:
                yield Growth(arm, f"the parts are not compared, since the sides differ in {_named(keys)}")
            continue
        noise = assumed_noise((getattr(result, arm) for result in (*base.good, *new.good)), rules.noise)
        growth = _growth(arm, before, after, noise)
        if keys := [*other_work(base, new, ()), *other_hardware(base, new, ())]:
            growth = replace(growth, summary=f"{growth.summary}; the sides differ in {_named(keys)}")
        if suspect or growth.grew:
            yield growth


def new_bottlenecks(base: Setup, new: Setup) -> list[tuple[Bottleneck, int]]:
    """The causes that no good launch of BASE names, each with the number of NEW's launches that do."""
    known = {found.cause for result in base.good for found in result.findings}
    fresh: dict[str, list[Bottleneck]] = {}
    for result in sorted(new.good, key=lambda result: result.started or "") if base.good else ():
        for cause, found in {found.cause: found for found in result.findings}.items():
            if cause not in known:
                fresh.setdefault(cause, []).append(found)
    return [(alike[0], len(alike)) for alike in fresh.values()]


def _arm_timed(finding: Finding) -> str | None:
    if finding.aspect != "speed":
        return None
    return "eager" if finding.figure.startswith("eager") else "compiled"  # whose fault a lost speed-up is


def _profiles(setup: Setup, arm: str) -> list[StepProfile]:
    def is_sound(profile: StepProfile) -> bool:
        figures = [profile.step_ms, *_phases(profile).values(), *profile.parts_ms.values()]
        return profile.step_ms > 0 and all(map(math.isfinite, figures))

    found = (getattr(getattr(result, arm), "profile", None) for result in setup.good)
    return [profile for profile in found if profile and is_sound(profile)]


def _obstacles(base: Setup, new: Setup, arm: str, rules: Rules) -> list[str]:
    """The differences under which milliseconds say nothing. --across cannot excuse a step of another size."""
    if refused := [*other_work(base, new, rules.across), *other_hardware(base, new, rules.across)]:
        return refused
    tokens = step_tokens(base, new, arm)
    sizes = (Role.STEP_SIZE | Role.STEP_LENGTH).keys
    resized = None in tokens and any(is_among(key, sizes) for key in other_work(base, new, ()))
    return ["the size of a step"] if resized or len(tokens - {None}) > 1 else []


def _named(keys: Sequence[str]) -> str:
    return ", ".join(map(short_key, keys))


def _phases(profile: StepProfile) -> dict[str, float]:
    return {phase: getattr(profile, f"{phase}_ms") or 0.0 for phase in _PHASES}


def _growth(arm: str, before: list[StepProfile], after: list[StepProfile], noise: float) -> Growth:
    by_parts = all(profile.parts_ms for profile in (*before, *after))
    names = STEP_PARTS if by_parts else _PHASES
    base_ms, new_ms = (median(profile.step_ms for profile in side) for side in (before, after))
    least = _LEAST_GROWTH * base_ms
    parts, gains = {}, {}
    for part in names:
        old, now = (
            [max(0.0, (each.parts_ms if by_parts else _phases(each)).get(part, 0.0)) for each in side]
            for side in (before, after)
        )
        parts[part] = median(old), median(now)
        # The interval is one of logarithms, and a part may take no time at all.
        ratio = launch_ratio([ms + least for ms in old], [ms + least for ms in now], noise, _CONFIDENCE)
        if (gain := median(now) - median(old)) > least and ratio.low > 1:
            gains[part] = gain

    grew = sorted(gains, key=gains.__getitem__, reverse=True) if new_ms > base_ms else []
    step = f"the traced step went from {base_ms:,.2f} to {new_ms:,.2f} ms"
    if grew:
        said = (f"{names[part]} grew by {gains[part]:,.2f} ms, to {parts[part][1]:,.2f}" for part in grew)
        summary = f"{'; '.join(said)}; {step}"
    elif new_ms > base_ms:
        gain, part = max((now - old, part) for part, (old, now) in parts.items())
        hint = f", though {names[part]} gained most, with {gain:,.2f} ms" if gain > least else ""
        summary = f"no part grew clearly{hint}; {step}"
    else:
        summary = f"{step}, so it shows no slow-down"
    if min(len(before), len(after)) == 1:
        summary += " (a side has only one traced step)"
    return Growth(arm, summary, grew, (base_ms, new_ms), parts)
