"""parallel.tensor: each rank holds some columns or rows of the planned layers, as in Megatron-LM.

With sequence parallelism, a rank also keeps only its own tokens between those layers. The modules work on
plain tensors, so that FLOPs, adapters and optimizers see what a rank really has.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from distbench.models.cuts import Cut, add_cut, own_cuts, read_through
from distbench.models.linears import routed_experts
from distbench.models.weights import names_of_parameters
from distbench.parallel.collectives import all_sum, gather, gather_columns, own_piece, scatter_sum
from distbench.parallel.mesh import TENSOR, Line
from distbench.parallel.tensor_plan import (
    COLUMNS,
    DIVIDED,
    EXPERTS,
    ROWS,
    SUMMED,
    Plan,
    Style,
    cut_dims,
    cut_layers,
    target_of,
)

_TOKENS = -2  # the dimension of the tokens, also where a mixture has flattened the rows
_SPLITS_SEQUENCE, _KEEPS_OWN = "_distbench_splits_sequence", "_distbench_keeps_own"
Change = Callable[[Tensor], Tensor]


class NotTokenwise(Exception):
    """The model does something with its hidden states that needs all their tokens."""


def apply(module: nn.Module, plan: Plan, line: Line, blocks: list[str]) -> None:
    """Marks the cuts, and adds the collectives. The tokens are shared out between `blocks`, if any."""
    _mark_cuts(module, plan, line)
    layers = {path: style for path, style in plan.items() if isinstance(target_of(module, path), nn.Module)}
    scatters: set[str] = set()
    regions: dict[str, bool] = {}
    for stack in _stacks(blocks, layers):
        _share_tokens(module.get_submodule(stack[0]), module.get_submodule(stack[-1]), line)
        for block in stack:
            regions |= _find_regions(module, block, layers, scatters)
    for path, style in plan.items():
        if style.way == DIVIDED:
            parent, _, name = path.rpartition(".")
            setattr(module.get_submodule(parent), name, target_of(module, path) // line.size)
        elif path in layers:
            _connect(module.get_submodule(path), style, line, path in scatters)
    for path, keeps_own in regions.items():
        _gather_around(module.get_submodule(path), line, keeps_own)


def hidden_input(args: Any, kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def splits_sequence(block: nn.Module) -> bool:
    """Whether the tokens are shared out on the way into this block."""
    return _SPLITS_SEQUENCE in vars(block)


def keeps_own_tokens(part: nn.Module) -> bool:
    """Whether this module works on all tokens, and then drops those of the other ranks."""
    return vars(part).get(_KEEPS_OWN, False)


def _mark_cuts(module: nn.Module, plan: Plan, line: Line) -> None:
    names, marked = names_of_parameters(module), set()
    for path, style in plan.items():
        for owner, attribute, dim, fused in cut_dims(module, path, style):
            if (parameter := getattr(owner, attribute)) in marked:  # a head that is tied to the embedding
                continue
            marked.add(parameter)
            cut = Cut(TENSOR, dim, parameter.shape[dim], line.size, line.index, fused)
            for parent, _, name in (name.rpartition(".") for name in names[parameter]):
                if cut not in own_cuts(sharer := module.get_submodule(parent)).get(name, ()):
                    add_cut(sharer, name, cut)


def _connect(layer: Any, style: Style, line: Line, scatters: bool) -> None:
    """Makes a cut layer give what its style says. One that `scatters` returns only this rank's tokens."""
    add_up = partial(scatter_sum, line=line, dim=_TOKENS) if scatters else partial(all_sum, line=line)
    if style.way == EXPERTS:
        _connect_experts(layer, line, add_up, scatters)
    elif style.way == SUMMED:
        _wrap(layer, None, add_up)
    elif style.way == COLUMNS:
        base: Any = cut_layers(layer, style)[0]
        [cut] = own_cuts(base)["weight"]
        if hasattr(base, "nf"):  # by which GPT-2's Conv1D shapes its output
            base.nf = len(cut.positions())
        if style.whole:
            _wrap(layer, None, partial(gather_columns, line=line, width=cut.size))
    elif isinstance(layer, nn.Embedding):
        _connect_embedding(layer, add_up)
    else:
        for each in cut_layers(layer, style):
            if each._parameters.get("bias") is not None:  # every rank adds it
                read_through(each, "bias", torch.div, line.size)
            _wrap(each, None, add_up)
        if style.whole:
            _wrap(layer, partial(own_piece, line=line, dim=-1), None)


def _connect_embedding(table: nn.Embedding, add_up: Change) -> None:
    """A token that another rank holds looks up any row, and is then zeroed."""
    [(start, length)], look_up = own_cuts(table)["weight"][0].spans(), table.forward
    if table.padding_idx is not None:
        table.padding_idx = table.padding_idx - start if 0 <= table.padding_idx - start < length else None

    def forward(tokens: Tensor) -> Tensor:
        own = (tokens >= start) & (tokens < start + length)
        return add_up(look_up((tokens - start) * own) * own.unsqueeze(-1))

    table.forward = forward  # type: ignore[method-assign, assignment]


def _connect_experts(experts: Any, line: Line, add_up: Change, gathers: bool) -> None:
    inner = experts.forward
    if experts.has_bias:
        read_through(experts, "down_proj_bias", torch.div, line.size)

    @wraps(inner)
    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        if gathers:  # the tokens, their experts and the experts' weights
            args = tuple([gather(each, line, 0) for each in args])
            kwargs = {key: gather(each, line, 0) for key, each in kwargs.items()}
        return add_up(inner(*args, **kwargs))

    experts.forward = forward


def _stacks(blocks: list[str], layers: Plan) -> list[list[str]]:
    """The lists of blocks in which anything is cut."""
    stacks = defaultdict(list)
    for path in blocks:
        stacks[path.rpartition(".")[0]].append(path)
    return [stack for stack in stacks.values() if any(_below(block, layers) for block in stack)]


def _below(path: str, layers: Plan) -> Plan:
    return {each: style for each, style in layers.items() if each.startswith(f"{path}.")}


def _find_regions(module: nn.Module, block: str, layers: Plan, scatters: set[str]) -> dict[str, bool]:
    """The modules of a block that take all tokens, and for each whether it must drop the others' again.

    Else a row-wise layer follows, which adds up and shares out in one collective, and joins `scatters`.
    """
    own, regions = _below(block, layers), dict[str, bool]()
    linear = {path for path in own if not isinstance(module.get_submodule(path), nn.Embedding)}
    columns = {path for path in linear if own[path].way == COLUMNS}
    rows = {path for path in linear - columns if own[path].way != EXPERTS}
    experts = [f"{block}.{path}" for path in routed_experts(module.get_submodule(block))]

    def visit(path: str) -> None:
        children = {f"{path}.{name}" for name, _ in module.get_submodule(path).named_children()}
        ends, starts = (each & _below(path, own).keys() for each in (rows, columns))
        # A module with only row-wise layers takes what another one's column-wise layers gave.
        only_ends = not starts and all(own[end] == Style(ROWS) for end in ends)
        if path in own:  # a layer that stands in the block by itself
            if own[path].way == EXPERTS or (path in rows and not own[path].whole):
                scatters.add(path)
            elif path in linear:
                regions[path] = own[path].whole
        elif path in experts:
            return
        elif path != block and children & (rows | columns) and not only_ends:
            if ends:
                regions[path] = not (len(ends) == 1 and ends <= children and own[min(ends)].way == ROWS)
            else:
                regions[path] = all(own[start].whole for start in starts)
            scatters.update(() if regions[path] else ends)
        elif path == block or any(each.startswith(f"{path}.") for each in (*own, *experts)):
            for child in sorted(children):
                visit(child)
        elif path.rpartition(".")[0] == block and _may_mix_tokens(module.get_submodule(path)):
            regions[path] = True

    visit(block)
    return regions


def _may_mix_tokens(part: nn.Module) -> bool:
    """A norm, a dropout or a linear layer takes each token by itself."""
    composite = any(next(child.parameters(), None) is not None for child in part.children())
    return (composite and not hasattr(part, "base_layer")) or isinstance(part, nn.Conv1d | nn.RNNBase)


def _share_tokens(first: nn.Module, last: nn.Module, line: Line) -> None:
    """Only inside the stack, since a model takes its positions and masks from the embeddings' length.

    Hooks lie outside a block's graph and checkpoint, so all blocks are alike and save only their own tokens.
    """

    def share(hidden: Tensor) -> Tensor:
        if hidden.dim() != 3 or hidden.shape[_TOKENS] % line.size:
            raise NotTokenwise(f"a block takes hidden states of shape {tuple(hidden.shape)}")
        return own_piece(hidden, line, _TOKENS)

    first.register_forward_pre_hook(lambda _, args, kwargs: _on_input(share, args, kwargs), with_kwargs=True)
    last.register_forward_hook(lambda _, __, out: _on_output(partial(gather, line=line, dim=_TOKENS), out))
    vars(first)[_SPLITS_SEQUENCE] = True


def _gather_around(region: nn.Module, line: Line, keeps_own: bool) -> None:
    inner = region.forward

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _on_input(partial(gather, line=line, dim=_TOKENS), args, kwargs)
        output, rows = inner(*args, **kwargs), hidden_input(args, kwargs).shape[:-1]
        return _on_output(partial(_own_tokens, rows, line), output) if keeps_own else output

    region.forward = forward
    vars(region)[_KEEPS_OWN] = keeps_own


def _own_tokens(rows: torch.Size, line: Line, output: Tensor) -> Tensor:
    if output.dim() > len(rows):
        return own_piece(output, line, len(rows) - 1)
    return own_piece(output.unflatten(0, rows), line, _TOKENS).flatten(0, 1)  # a mixture has flattened them


def _wrap(part: nn.Module, enter: Change | None, leave: Change | None) -> None:
    inner = part.forward

    @wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if enter is not None:
            args, kwargs = _on_input(enter, args, kwargs)
        output = inner(*args, **kwargs)
        return output if leave is None else _on_output(leave, output)

    part.forward = forward


def _on_input(change: Change, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": change(kwargs["hidden_states"])}


def _on_output(change: Change, output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
