"""The limits on a config. They lie far beyond real work, and turn a slip of the finger into a refusal."""

import re
from collections.abc import Iterator
from typing import Any

MAX_STEPS = 100_000
MAX_LORA_RANK = 4096
MAX_PATTERNS, MAX_PATTERN_LENGTH = 1024, 256
MAX_GRAD_ACCUM = 2**14
MAX_MICRO_STEP_TOKENS = 2**28  # on one rank
MAX_LAYERS = 2**10
MAX_EXPERTS = 2**12  # in one layer
MAX_YAML_CHARACTERS = 1_000_000
MAX_YAML_VALUES = 100_000
MAX_INCLUDED_FILES = 100
MAX_NESTING = 20

# The keys below model.config that count modules, as transformers, diffusers and timm name them. Building
# takes time for each module, even with no weights. A width needs no limit, since it costs only memory.
_LAYERS = r"(\w+_)?layers|n_layer|num_layer|depth|(n|num)_blocks|num_hidden_groups|inner_group_num"
_COUNTS = {
    re.compile(rf"\.({_LAYERS}|(depths|\w*layers_per_block)(\.\d+)?)$"): MAX_LAYERS,
    re.compile(r"\.((\w+_)?(n|num)_(\w+_)?)?experts$"): MAX_EXPERTS,
}


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value inside `value`, with its dotted key. In a list, the index is the last part."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def excessive_count(architecture: dict[str, Any]) -> str | None:
    """Says which key of a model's config asks for more modules than its limit, if one does."""
    for key, value in leaves(architecture, "model.config"):
        for names, limit in _COUNTS.items():
            if isinstance(value, int | float) and value > limit and names.search(key):
                return f"{key}={value} is beyond the limit of {limit:,}"
    return None
