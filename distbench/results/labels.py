"""Names setups by what tells them apart."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from distbench.config.keys import Role, short_key
from distbench.results.meshes import mark_words
from distbench.results.setups import ABSENT, Facts, Setup, show


def varying_keys(setups: Sequence[Setup]) -> list[str]:
    """The keys that tell these setups apart. What an early failure has not resolved tells nothing."""
    values: dict[str, set] = defaultdict(set)
    holders: dict[str, int] = defaultdict(int)
    for setup in setups:
        for key, value in setup.facts.items():
            holders[key] += 1
            if key not in Role.RESOLVED_LATE.keys or not setup.unresolved(key):
                values[key].add(value)
    described = sum(bool(setup.environment) for setup in setups)

    def optional(key: str) -> bool:
        """Whether it is one of the keys that are there only if somebody has set them."""
        if key.startswith("variables."):
            return holders[key] < described
        return key.startswith("model.config.") and holders[key] < len(setups)

    return [key for key in holders if len(values[key]) > 1 or optional(key)]


def label_setups(setups: Sequence[Setup]) -> dict[Setup, str]:
    """Short names: the model, what tells a setup from the others of that model, and always its degrees."""
    by_model = defaultdict(list)
    for setup in setups:
        by_model[setup.model].append(setup)
    labels = {}
    for model, group in by_model.items():
        holders = Counter(key for setup in group for key in setup.settings)
        partial = [key for key, count in holders.items() if count < len(group)]  # as after an upgrade
        keys = _without_followers(group, list(dict.fromkeys([*varying_keys(group), *partial])))
        for setup in group:
            words = (f"{short_key(key)}={show(setup.facts[key])}" for key in keys if key in setup.facts)
            labels[setup] = " ".join([model, *dict.fromkeys([*words, *mark_words(setup.settings)])])
    namesakes = defaultdict(list)
    for setup, label in labels.items():
        namesakes[label].append(setup)
    for group in namesakes.values():
        for setup, digests in telling_digests(group).items():
            labels[setup] += "".join(f" {key}={digest}" for key, digest in digests.items())
    return labels


def telling_digests(setups: Sequence[Setup]) -> dict[Setup, Facts]:
    """For each setup, those of its digests that differ from another's."""
    values = Counter(key for key, _ in {item for setup in setups for item in setup.digests.items()})
    return {s: {key: digest for key, digest in s.digests.items() if values[key] > 1} for s in setups}


def _without_followers(group: list[Setup], keys: list[str]) -> list[str]:
    """Drops the keys that only follow another, as every width follows `size`, unless they were typed."""
    chosen: list[str] = []
    classes = [0] * len(group)
    typed = {key for setup in group for key in setup.typed}
    leading = {*typed, *Role.LABEL.keys, "torch"}
    leading |= {"data"} if any(setup.results[0].recording for setup in group) else set()  # which says so
    for key in sorted(keys, key=lambda key: short_key(key) not in leading):
        numbers: dict[tuple, int] = {}
        finer = [
            numbers.setdefault((number, setup.facts.get(key, ABSENT)), len(numbers))
            for number, setup in zip(classes, group, strict=True)
        ]
        if short_key(key) in leading or len(numbers) > len(set(classes)):
            chosen.append(key)
            classes = finer
    return chosen
