"""Decides which weights train: `model.freeze` and `lora.*`.

It changes which parameters a model has, so it comes before all of ORDER, and goes to every model of a run.
"""

import re
from dataclasses import dataclass, replace

from torch import Tensor, nn

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.models.linears import stacked_experts
from distbench.models.names import matching, no_match, short_names
from distbench.models.weights import Skeleton, names_of_parameters
from distbench.transforms import lora


@dataclass(frozen=True)
class Choice:
    """By the names of the stock model."""

    targets: list[str]  # of LoRA
    unfrozen: list[str]  # the parameters that no pattern of model.freeze matches


def changes_parameters(config: Config) -> bool:
    return bool(config.lora.rank or config.model.freeze)


def choose(config: Config, module: nn.Module, blocks: list[str]) -> Choice:
    targets = lora.find_targets(module, blocks, config.lora) if config.lora.rank else []
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    frozen = {name for pattern in config.model.freeze for name in matching(pattern, [*names, *targets])}
    if targets and frozen.issuperset(targets):
        raise BadInput(
            "model.freeze covers every layer that LoRA would adapt; LoRA freezes the base by itself"
        )
    return Choice(*([name for name in each if name not in frozen] for each in (targets, names)))


def cut(choice: Choice, twin: nn.Module, heirs: list[str]) -> Choice:
    """The choice for a shallower model. Of each stack, the last of `heirs` takes over from those cut."""
    present = {*dict(twin.named_modules()), *dict(twin.named_parameters(remove_duplicate=False))}
    last = {path.rpartition(".")[0]: path for path in heirs}

    def moved(name: str) -> str:
        for stack, block in last.items():
            if name not in present and (found := re.fullmatch(rf"{re.escape(stack)}\.\d+(\..*)?", name)):
                return block + (found[1] or "")
        return name

    def kept(names: list[str]) -> list[str]:
        return [name for name in dict.fromkeys(map(moved, names)) if name in present]

    return Choice(kept(choice.targets), kept(choice.unfrozen))


def apply(skeleton: Skeleton, choice: Choice, config: Config, moved: bool = False) -> Skeleton:
    """Changes the skeleton's module in place. `moved` gives the adapters values as after some training."""
    module, unfrozen = skeleton.module, set(choice.unfrozen)
    before = names_of_parameters(module)
    for parameter, names in before.items():
        if not unfrozen.issuperset(names):
            parameter.requires_grad_(False)
    if not choice.targets:
        return skeleton
    lora.add_adapters(module, choice.targets, config.lora)
    after = names_of_parameters(module)
    stock = {new: old for p, names in before.items() for old, new in zip(names, after[p], strict=True)}
    added = [names[0] for parameter, names in after.items() if parameter not in before]
    for name in (name for pattern in config.model.freeze for name in matching(pattern, added)):
        module.get_parameter(name).requires_grad_(False)
    draw = lora.drawer(module, config.seed, moved)

    def value_of(name: str) -> Tensor:
        return skeleton.value_of(stock[name]) if name in stock else draw(name)

    stored = {new: skeleton.stored[old] for new, old in stock.items() if old in skeleton.stored}
    return replace(skeleton, value_of=value_of, stored=stored)


def apply_to_draft(skeleton: Skeleton, blocks: list[str], config: Config) -> tuple[list[str], list[str]]:
    """Raises BadInput for what matches nothing. Returns the changes and the notes for the result."""
    if not changes_parameters(config):
        return [], []
    module = skeleton.module
    choice, experts = choose(config, module, blocks), stacked_experts(module)
    stock = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    apply(skeleton, choice, config)
    parameters = names_of_parameters(module)
    changes = [lora.describe(choice.targets, config.lora)] if choice.targets else []
    names = [*stock, *(each[0] for each in parameters.values() if ".lora_" in each[0])]
    for pattern in config.model.freeze:
        if not (found := matching(pattern, names)):
            raise no_match("model.freeze", pattern, "parameter", names)
        changes.append(f"model.freeze={pattern} freezes {len(found):,} tensor(s)")
    notes = [
        f"{' and '.join(tied)} are one weight, so model.freeze freezes it in each place"
        for tied in parameters.values()
        if not choice.targets and 0 < len(set(tied).intersection(choice.unfrozen)) < len(tied)
    ]
    if choice.targets and experts:
        notes += _notes_on_experts(experts, choice.targets, named=not config.lora.uses_default_targets)
    return changes, notes


def _notes_on_experts(experts: list[str], targets: list[str], named: bool) -> list[str]:
    if not set(experts).isdisjoint(targets):
        return [
            "peft adds an adapter of stacked experts to their whole weight, so a step takes that weight's "
            "gradient on the way, and FLOPs and MFU count it"
        ]
    how = f"name them in lora.targets to adapt them: {', '.join(short_names(experts))}"
    return [] if named else [f"the stacked experts are no linear layers and have no adapters; {how}"]
