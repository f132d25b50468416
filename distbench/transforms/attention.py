"""Chooses the implementation of attention."""

from torch import nn

from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    if config.attention != "auto":
        raise BadInput("attention takes only auto so far")
    return None


def implementation_of(model: nn.Module) -> str | None:
    """What the attention layers of a model of transformers are set to. Its parts may differ."""
    found, inherited = set(), dict[str, str | None]()
    for path, part in model.named_modules():
        own = getattr(getattr(part, "config", None), "_attn_implementation", None)
        inherited[path] = own or inherited.get(path.rpartition(".")[0])
        if "attention" in type(part).__name__.lower():
            found.add(inherited[path])
    return ", ".join(sorted(filter(None, found))) or None
