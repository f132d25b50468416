"""Cuts the model under test along the tensor, context and expert axes."""

from torch import nn

from distbench.config.schema import Config
from distbench.parallel import context, expert, tensor
from distbench.parallel.mesh import CONTEXT, EXPERT, TENSOR, Mesh
from distbench.parallel.split import Split
from distbench.parallel.tensor_plan import COLUMNS, Style, resolve_plan
from distbench.transforms.transform import Site, Transform


def choose(config: Config, draft: Site) -> Transform | None:
    return Transform(_apply) if config.parallel.degrees else None


def _apply(site: Site) -> None:
    assert site.mesh
    split_model(site.module, site.blocks, site.split, site.mesh)


def split_model(
    module: nn.Module, blocks: list[str], split: Split, mesh: Mesh, connected: bool = True
) -> None:
    """A model that is not `connected` has the shapes of a rank, and needs no process group."""
    if EXPERT in split.axes:  # first, so that the tensor ranks gather their tokens around it
        expert.apply(module, mesh.line(EXPERT, connected))
    if TENSOR in split.axes:
        plan = resolve_plan(module, split.tensor_plan)
        if split.head in plan:  # the loss takes the logits as they lie
            plan[split.head] = Style(COLUMNS)
        tensor.apply(module, plan, mesh.line(TENSOR, connected), blocks if split.sequence else [])
    if CONTEXT in split.axes:
        context.apply(module, mesh.line(CONTEXT, connected))
