"""Finds, for each setup of BASE, the setup of NEW that asked for the same."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distbench.results.setups import ABSENT, RESOLVED_LATE, Setup, short_key

# They change how much is measured or checked, and not the work of a step.
_HARMLESS = ("seed", "steps", "warmup", "accuracy", "profile", "reference_memory", "model.torchbench")
_HARDWARE = ("devices", "threads")


@dataclass(frozen=True)
class Pair:
    base: Setup | None
    new: Setup | None


def is_among(key: str, names: Sequence[str]) -> bool:
    """`parallel` stands for parallel.name and every other key below it."""
    return any(name in (key, short_key(key)) or key.startswith(f"{name}.") for name in names)


def pair_setups(base: Sequence[Setup], new: Sequence[Setup], across: Sequence[str] = ()) -> list[Pair]:
    """`across` names keys that may differ. A setup without a partner is paired with None."""
    groups: dict[str, tuple[list[Setup], list[Setup]]] = defaultdict(lambda: ([], []))
    for side, setups in enumerate((base, new)):
        for setup in setups:
            groups["" if "model" in across else setup.model][side].append(setup)
    return [pair for group in groups.values() for pair in _pair_one_model(*group, across)]


def _pair_one_model(base: list[Setup], new: list[Setup], across: Sequence[str]) -> list[Pair]:
    if len(base) == len(new) == 1:
        return [Pair(base[0], new[0])]  # if they differ, saying how helps more than calling one missing
    base_keys, new_keys = ({key for setup in side for key in setup.facts} for side in (base, new))
    keys = base_keys | new_keys
    environment = {key for setup in (*base, *new) for key in setup.environment}
    one_sided = base_keys ^ new_keys
    # Each round ignores more keys than the last, so the closest partners find each other first.
    rounds = [
        set(),
        {key for key in one_sided if not key.startswith("model.config.")},
        environment - set(_HARDWARE),
        one_sided,
        {key for key in keys if key in _HARMLESS or is_among(key, across)},
        environment,
        set(RESOLVED_LATE),
    ]
    pairs: list[Pair] = []
    for ignored in rounds:
        keys -= ignored
        base, new = _match(base, new, sorted(keys), lambda a, b: _asked_alike(a, b, across), pairs)
    return [*pairs, *(Pair(setup, None) for setup in base), *(Pair(None, setup) for setup in new)]


def _match(
    base: list[Setup],
    new: list[Setup],
    keys: list[str],
    accept: Callable[[Setup, Setup], bool],
    pairs: list[Pair],
) -> tuple[list[Setup], list[Setup]]:
    """Adds the pairs that agree on `keys`, and returns the setups that are left."""
    buckets: dict[tuple, list[Setup]] = defaultdict(list)
    for setup in reversed(base):
        buckets[tuple(setup.facts.get(key, ABSENT) for key in keys)].append(setup)
    paired, unpaired = set(), []
    refused: set[tuple] = set()
    for setup in new:
        values = tuple(setup.facts.get(key, ABSENT) for key in keys)
        # What a bucket has refused once it will refuse again, and asking it each time would be quadratic.
        asked = (values, *((setup.settings.get(key), setup.typed(key)) for key in RESOLVED_LATE))
        bucket = [] if asked in refused else buckets.get(values, [])
        index = next((i for i in reversed(range(len(bucket))) if accept(bucket[i], setup)), None)
        if index is None:
            refused.add(asked)
            unpaired.append(setup)
            continue
        # The last one stays, so that every variant in NEW is judged against it.
        partner = bucket.pop(index) if len(bucket) > 1 else bucket[0]
        paired.add(partner)
        pairs.append(Pair(partner, setup))
    return [setup for setup in base if setup not in paired], unpaired


def _asked_alike(base: Setup, new: Setup, across: Sequence[str]) -> bool:
    """Two runs that left the precision to `auto` asked for the same, whatever it became."""
    return all(
        base.settings.get(key) == new.settings.get(key)
        or base.unresolved(key)
        or new.unresolved(key)
        or is_among(key, across)
        or (key in ("device", "precision") and not base.typed(key) and not new.typed(key))
        for key in RESOLVED_LATE
    )


def differences(base: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    if base == new:
        return {}
    both = {key: (base.get(key, ABSENT), new.get(key, ABSENT)) for key in base | new}
    return {key: values for key, values in both.items() if values[0] != values[1]}


def other_work(base: Setup, new: Setup, across: Sequence[str]) -> list[str]:
    """The keys whose difference means that the two did not do the same work."""
    keys = []
    for key, values in differences(base.settings, new.settings).items():
        if key in _HARMLESS or is_among(key, across):
            continue
        if key in RESOLVED_LATE and (base.unresolved(key) or new.unresolved(key)):
            continue
        # A key that one release lacks is no change, unless it is an override of the architecture.
        overridden = key.startswith("model.config.") and (base.typed(key) or new.typed(key))
        if ABSENT not in values or overridden:
            keys.append(key)
    sizes = {setup.median(lambda result: result.model.parameters) for setup in (base, new)} - {None}
    on_purpose = any(name.partition(".")[0] in ("model", "size") for name in across)
    return keys or (["model.parameters"] if len(sizes) > 1 and not on_purpose else [])


def other_hardware(base: Setup, new: Setup, across: Sequence[str]) -> list[str]:
    """The keys whose difference means that times say nothing about the software."""
    changed = differences(base.environment, new.environment)
    return [key for key in _HARDWARE if key in changed and key not in across]
