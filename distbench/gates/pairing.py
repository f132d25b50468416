"""Finds, for each setup of BASE, the setup of NEW that asked for the same."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from distbench.config.keys import Role, is_among
from distbench.gates.work import HARDWARE, is_chosen
from distbench.results.setups import ABSENT, RANK_COUNTS, Facts, Setup, launch_identity


@dataclass(frozen=True)
class Pair:
    base: Setup | None
    new: Setup | None


def pair_setups(base: Sequence[Setup], new: Sequence[Setup], across: Sequence[str] = ()) -> list[Pair]:
    """`across` names keys that may differ. A setup without a partner is paired with None."""
    groups: dict[str, tuple[list[Setup], list[Setup]]] = defaultdict(lambda: ([], []))
    for side, setups in enumerate((base, new)):
        # Sorted, so that among equally close partners the names of folders do not choose.
        for setup in sorted(setups, key=lambda s: (s.model, repr(sorted((s.facts | s.digests).items())))):
            groups["" if "model" in across else setup.model][side].append(setup)
    return [_without_copies(pair) for group in groups.values() for pair in _pair_one_model(*group, across)]


def _without_copies(pair: Pair) -> Pair:
    """Where NEW holds a copy of BASE beside launches of its own, the copy would hide a change."""
    base, new = pair.base, pair.new
    if not base or not new or len(new.launches) <= len(base.launches):
        return pair
    copied = {launch_identity(launch.result) for launch in base.launches}
    own = [launch for launch in new.launches if launch_identity(launch.result) not in copied]
    return Pair(base, replace(new, launches=own)) if len(own) + len(copied) == len(new.launches) else pair


def _pair_one_model(base: list[Setup], new: list[Setup], across: Sequence[str]) -> list[Pair]:
    if len(base) == len(new) == 1:
        return [Pair(base[0], new[0])]  # if they differ, saying how helps more than calling one missing
    base_keys, new_keys = ({key for s in side for key in s.facts | s.digests} for side in (base, new))
    keys, one_sided = base_keys | new_keys, base_keys ^ new_keys
    environment = {key for setup in (*base, *new) for key in setup.environment}
    # A key that one side lacks tells setups apart only where somebody chose its value.
    facts = {
        setup: {
            k: v for k, v in (setup.facts | setup.digests).items() if k in environment or k not in one_sided
        }
        | {key: setup.settings[key] for key in one_sided if is_chosen(setup, key)}
        for setup in (*base, *new)
    }
    # Each round ignores more keys than the last, so the closest partners find each other first.
    same_request = [
        set(),
        environment & one_sided,
        environment - set(HARDWARE),
        {key for setup in (*base, *new) for key in setup.digests},
        {key for key in keys if is_among(key, (*Role.HARMLESS.keys, *across))},
    ]
    pairs: list[Pair] = []
    alone = base
    for ignored in (*same_request, environment, set(Role.RESOLVED_LATE.keys), one_sided):
        keys -= ignored
        found, alone, new = _match(alone, new, sorted(keys), facts, across)
        pairs += found
    # NEW may hold a point both as BASE has it and upgraded. The first must not take BASE from the second.
    keys = base_keys | new_keys
    for ignored in same_request:
        keys -= ignored
        found, _, new = _match(base, new, sorted(keys), facts, across)
        pairs += found
    return [*pairs, *(Pair(setup, None) for setup in alone), *(Pair(None, setup) for setup in new)]


def _match(
    base: list[Setup], new: list[Setup], keys: list[str], facts: dict[Setup, Facts], across: Sequence[str]
) -> tuple[list[Pair], list[Setup], list[Setup]]:
    """Returns the pairs that agree on `keys`, and the setups of each side that are left."""
    buckets: dict[tuple, list[Setup]] = defaultdict(list)
    for setup in reversed(base if new else []):
        buckets[tuple(facts[setup].get(key, ABSENT) for key in keys)].append(setup)
    pairs, unpaired = [], []
    refused: set[tuple] = set()
    for setup in new:
        values = tuple(facts[setup].get(key, ABSENT) for key in keys)
        # What a bucket has refused once it will refuse again, and asking it each time would be quadratic.
        asked = (values, *((setup.settings.get(key), key in setup.typed) for key in Role.RESOLVED_LATE.keys))
        bucket = [] if asked in refused else buckets.get(values, [])
        index = next(
            (i for i in reversed(range(len(bucket))) if _asked_alike(bucket[i], setup, across)), None
        )
        if index is None:
            refused.add(asked)
            unpaired.append(setup)
            continue
        # The last one stays, so that every variant in NEW is judged against it.
        partner = bucket.pop(index) if len(bucket) > 1 else bucket[0]
        pairs.append(Pair(partner, setup))
    paired = {pair.base for pair in pairs}
    return pairs, [setup for setup in base if setup not in paired], unpaired


def _asked_alike(base: Setup, new: Setup, across: Sequence[str]) -> bool:
    """Two runs that left the precision to `auto` asked for the same, whatever it became."""
    return all(
        base.settings.get(key) == new.settings.get(key)
        or base.unresolved(key)
        or new.unresolved(key)
        or is_among(key, across)
        or (key not in RANK_COUNTS and key not in base.typed and key not in new.typed)
        for key in Role.RESOLVED_LATE.keys
    )
