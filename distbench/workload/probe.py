"""Runs a shallow model without weights or peers, to learn whether it bears being split."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from distbench.data.batches import Batch
from distbench.errors import BadInput, first_line
from distbench.models.weights import Skeleton, filler
from distbench.parallel import context
from distbench.parallel.mesh import Mesh
from distbench.parallel.split import Split
from distbench.parallel.tensor import NotTokenwise, hidden_input, splits_sequence
from distbench.runtime.nested import tensors_in
from distbench.runtime.operators import name_of, named_arguments
from distbench.runtime.weightless import Weightless
from distbench.transforms.split_loss import split_loss
from distbench.transforms.splitting import split_model

STRETCH = 23  # of a probe's rows on one rank. It is a prime, so that no other dimension is that long
_ALONG_A_DIMENSION = ("cumsum", "cumprod", "roll", "flip", "topk", "sort", "_softmax", "mean", "sum")


@dataclass(frozen=True)
class Probe:
    spare: Callable[[], tuple[nn.Module, list[str]]]  # builds a skeleton with a block of each kind
    batch: Batch
    mesh: Mesh

    def failure(self, split: Split, mode: Weightless | None = None) -> str | None:
        """Why a forward pass fails, if it does."""
        (module, blocks), mode = self.spare(), mode or Weightless()
        whole = {name: (p.shape, p.dtype) for name, p in module.named_parameters(remove_duplicate=False)}
        split_model(module, blocks, split, self.mesh, connected=False)
        split_loss(module, split, self.mesh, connected=False)
        if split.sequence:
            _forbid_work_between(module, blocks)

        def weightless(name: str) -> Tensor:
            with mode.fake:
                return torch.empty(whole[name][0], dtype=whole[name][1])

        try:
            with ExitStack() as stack:
                if isinstance(mode, AlongTheRow):
                    stack.enter_context(mode.following(module, blocks))
                stack.enter_context(mode)
                filler(Skeleton(module, weightless), torch.device("cpu"), lambda value: value)("")
                module(**self.batch)
        except BadInput:
            raise
        except NotTokenwise as error:
            return str(error)
        except Exception as error:  # any model's code may raise anything
            return f"run without weights, it raised {type(error).__name__}: {first_line(error, 160)}"
        return None


def _forbid_work_between(module: nn.Module, blocks: list[str]) -> None:
    """What a model does between two blocks, such as adding an image's features, may go by position."""
    left: list[tuple[Tensor, int]] = []

    def leave(_: nn.Module, _inputs: Any, output: Any) -> None:
        hidden = next(tensors_in(output))
        left[:] = [(hidden, hidden._version)]

    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = hidden_input(args, kwargs)
        if left and (hidden is not left[0][0] or hidden._version != left[0][1]):
            raise NotTokenwise("it changes the hidden states between two blocks")

    sharing = {path.rpartition(".")[0] for path in blocks if splits_sequence(module.get_submodule(path))}
    for path in (path for path in blocks if path.rpartition(".")[0] in sharing):
        block = module.get_submodule(path)
        block.register_forward_hook(leave)
        if not splits_sequence(block):
            block.register_forward_pre_hook(enter, with_kwargs=True)


class AlongTheRow(Weightless):
    """Finds what a block does along the row outside attention, which would see one stretch alone.

    Some of that shows only at lengths that the check's reference cannot hold, so it must be refused.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: str | None = None
        self.attended = False
        self._paths: list[str] = []

    @contextmanager
    def following(self, module: nn.Module, blocks: list[str]) -> Iterator[None]:
        inside, attend = tuple(f"{block}." for block in blocks), context.attend_by_heads
        for path, part in module.named_modules():
            if f"{path}.".startswith(inside):
                part.register_forward_pre_hook(lambda *_, path=path: self._paths.append(path))
                part.register_forward_hook(lambda *_: self._paths.__delitem__(-1))

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            paths, self._paths, self.attended = self._paths, [], True
            output = attend(*args, **kwargs)
            self._paths = paths
            return output

        with mock.patch.object(context, "attend_by_heads", unwatched):
            yield

    def run(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        output = super().run(func, args, kwargs, inputs)
        if self._paths and not self.found and (what := _along_the_row(func, args, output)):
            self.found = f"{self._paths[-1]} {what}"
        return output


def _along_the_row(func: Any, args: Any, output: Any) -> str | None:
    name, shapes = name_of(func), [list(each.shape) for each in tensors_in(output)]
    if name == "arange" and shapes == [[STRETCH]]:
        return "counts the positions by itself"
    if any(shape.count(STRETCH) > 1 for shape in shapes):
        return "relates the tokens to one another outside transformers' attention interface"
    source = args[0] if args and isinstance(args[0], Tensor) else None
    if source is None or STRETCH not in source.shape:
        return None
    along = source.shape.index(STRETCH) - source.dim()
    named = named_arguments(func, args, {})
    dims = named.get("dim", named.get("dims"))
    dims = [dim % source.dim() - source.dim() for dim in ([dims] if isinstance(dims, int) else dims or ())]
    resized = name in ("slice", "constant_pad_nd", "convolution") and STRETCH not in shapes[0]
    return (
        f"takes a {name} along the row" if resized or (name in _ALONG_A_DIMENSION and along in dims) else None
    )
