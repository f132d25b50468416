"""What a transform is. Its file has `choose(config, draft)`, which returns it, or None if it is off.

`choose` looks at a draft of the model before any work begins, and raises BadInput for what cannot work.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from distbench.compile.compiler import Compiler
from distbench.config.schema import CompileConfig
from distbench.parallel.mesh import Mesh
from distbench.parallel.split import Split
from distbench.recipe.levers import Recipe
from distbench.results.record import Stage

# The models of a run: the one under test, and the check's plain ones at the run's precision and in fp64.
Role = Literal["arms", "baseline", "reference"]


@dataclass(frozen=True)
class Site:
    """One model to transform. Its parameters have no values yet, and it may be a shallower twin."""

    module: nn.Module
    blocks: list[str]
    recipe: Recipe = field(default_factory=Recipe)
    compiler: Compiler = field(default_factory=lambda: Compiler(CompileConfig("none")))
    simulated: bool = False  # of a draft: the run is planned or checked away from its device
    mesh: Mesh | None = None  # of the model under test
    split: Split = field(default_factory=Split)


@dataclass(frozen=True)
class Transform:
    apply: Callable[[Site], None]
    roles: tuple[Role, ...] = ("arms",)
    off: str | None = None  # KEY=VALUE. If it is given, a check that fails tries again without the transform
    stage: Stage = "step"  # what is at fault if that passes
    changes: Sequence[str] = ()  # for the result: how the model differs from what its library builds
    notes: Sequence[str] = ()
