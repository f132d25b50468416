"""Causal attention within each example of packed rows, with no mask of the row's size.

It is one operator that takes the boundaries as a tensor of fixed shape, so a compiled graph serves every
batch. The private operators of torch's fused attention are used here alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_SCORES = 2**24  # at one time, where no fused kernel serves
_MOST_FLASH_WIDTH = 256
_aten = torch.ops.aten
Triple = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class _Options:
    length: int  # of a row, and so the most of any example
    window: int  # the keys that a query sees, with its own
    scale: float
    dropout: float = 0.0
    seed: int = 0


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    window: int | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Takes [rows, heads, length, width], where keys may have fewer heads. Gives [rows, length, heads, ...].

    `cu_seqlens` holds where each example starts in the rows laid end to end, and then their end once or more.
    """
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    seed = torch.randint(2**62, (), device=query.device) if dropout else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return _forward(query, key, value, cu_seqlens, seed, window or 0, scale, dropout)[0]


def kernel_for(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> str:
    """`varlen` is one call of CUDA's flash attention. The CPU's `flash`, and `math`, loop over examples."""
    width, values = query.shape[-1], value.shape[-1]
    if dropout:
        return "math"
    if query.is_cuda and query.element_size() == 2 and values <= width <= _MOST_FLASH_WIDTH:
        sound = _varlen_is_sound(query.device, query.dtype, query.shape[1], key.shape[1], width, values)
        return "varlen" if sound else "math"
    return "flash" if query.is_cpu and width == values else "math"


# The name makes it attention to the FLOP counter, the planner and the profile.
@torch.library.custom_op(
    "distbench::_scaled_dot_product_packed_attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    window: int,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logarithm of each query's sum of exponentials, as [heads, tokens]."""
    kernel, options = kernel_for(query, key, value, dropout), _options(query, seed, window, scale, dropout)
    with torch.autocast(query.device.type, enabled=False):
        output, sums = _attend(kernel, _by_token(query, key, value), cu_seqlens, options)
    return output.unflatten(0, (len(query), -1)), sums


@torch.library.custom_op(
    "distbench::_scaled_dot_product_packed_attention_backward",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    output: Tensor,
    sums: Tensor,
    window: int,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    kernel, options = kernel_for(query, key, value, dropout), _options(query, seed, window, scale, dropout)
    results = grad.flatten(0, 1).contiguous(), output.flatten(0, 1), sums
    with torch.autocast(query.device.type, enabled=False):
        grads = _differentiate(kernel, _by_token(query, key, value), results, cu_seqlens, options)
    of_query, of_key, of_value = (each.unflatten(0, (len(query), -1)).transpose(1, 2) for each in grads)
    return of_query, of_key, of_value


@_forward.register_fake
def _(query: Tensor, _key: Tensor, value: Tensor, *_others: Any) -> tuple[Tensor, Tensor]:
    rows, heads, length, _ = query.shape
    sums = query.new_empty(heads, rows * length, dtype=_wide(query))
    return query.new_empty(rows, length, heads, value.shape[-1]), sums


@_backward.register_fake
def _(_grad: Tensor, *inputs: Any) -> Any:
    return tuple(each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for each in inputs[:3])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _of_sums: Tensor) -> Any:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *(5 * [None])


_forward.register_autograd(_gradients, setup_context=_save)
PACKED_ATTENTION = torch.ops.distbench._scaled_dot_product_packed_attention.default


def _options(query: Tensor, seed: Tensor | None, window: int, scale: float, dropout: float) -> _Options:
    length = query.shape[2]
    return _Options(length, min(window or length, length), scale, dropout, 0 if seed is None else int(seed))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _by_token(*tensors: Tensor) -> Any:
    """As [tokens, heads, width], which is how models lay them out in memory."""
    flat = (each.transpose(1, 2).flatten(0, 1) for each in tensors)
    return tuple(each if each.stride(-1) == 1 else each.contiguous() for each in flat)


def _attend(kernel: str, inputs: Triple, cu_seqlens: Tensor, options: _Options) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    if kernel == "varlen":
        output, sums, *_ = _aten._flash_attention_forward(
            query,
            key,
            _widened(value, query),
            *_varlen_arguments(cu_seqlens, options),
            False,
            **_flash(options),
        )
        return output[..., : value.shape[-1]].contiguous(), sums
    output = query.new_empty(*query.shape[:2], value.shape[-1])
    sums = query.new_empty(query.shape[1], len(query), dtype=_wide(query))
    for queries, keys, fused in _parts(kernel, cu_seqlens, query.shape[1], options):
        own = [each.transpose(0, 1) for each in (query[queries], key[keys], value[keys])]
        if fused:
            part, part_sums = _aten._scaled_dot_product_flash_attention_for_cpu(
                *(each[None] for each in own), is_causal=True, scale=options.scale
            )
            part, sums[:, queries] = part[0], part_sums[0]
        else:
            part_query, part_key, part_value = _ungrouped(own)
            scores = _scores(part_query, part_key, options)
            sums[:, queries] = scores.logsumexp(-1)
            part = _dropped(scores.softmax(-1), queries.start, options) @ part_value
        output[queries] = part.transpose(0, 1)
    return output, sums


def _differentiate(
    kernel: str, inputs: Triple, results: Triple, cu_seqlens: Tensor, options: _Options
) -> list[Tensor]:
    """`results` are the output's gradient, and what _attend gave."""
    (query, key, value), (grad, output, sums) = inputs, results
    if kernel == "varlen":
        unused = query.new_empty(2, dtype=torch.uint64)  # the random state of dropout
        grad, wide_value, output = (_widened(each, query) for each in (grad, value, output))
        found = _aten._flash_attention_backward(
            *(grad, query, key, wide_value, output, sums),
            *(*_varlen_arguments(cu_seqlens, options), unused, unused),
            **_flash(options),
        )
        return [each[..., : like.shape[-1]].contiguous() for each, like in zip(found, inputs, strict=True)]
    grads = [each.new_zeros(each.shape, dtype=_wide(each)) for each in inputs]
    for queries, keys, fused in _parts(kernel, cu_seqlens, query.shape[1], options):
        own = [each.transpose(0, 1) for each in (grad[queries], query[queries], key[keys], value[keys])]
        own += [output[queries].transpose(0, 1), sums[:, queries]]
        if fused:
            found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(each[None] for each in own), 0.0, True, scale=options.scale
            )
            found = [each[0] for each in found]
        else:
            found = _math_gradients(own, queries.start, options)
        for whole, place, part in zip(grads, (queries, keys, keys), found, strict=True):
            whole[place] += part.transpose(0, 1)
    return [each.to(query.dtype) for each in grads]


def _parts(
    kernel: str, cu_seqlens: Tensor, heads: int, options: _Options
) -> Iterator[tuple[slice, slice, bool]]:
    """Yields queries, the keys that they may see, and whether the fused kernel takes them."""
    for start, end in pairwise(cu_seqlens.tolist()):
        if kernel == "flash" and 0 < end - start <= options.window:
            yield slice(start, end), slice(start, end), True
        elif end > start:
            reach = min(end - start, options.window)
            count = max(1, min(max(reach, 64), MOST_SCORES // (2 * heads * reach)))
            for first in range(start, end, count):
                last = min(first + count, end)
                yield slice(first, last), slice(max(start, first - options.window + 1), last), False


def _ungrouped(tensors: list[Tensor]) -> list[Tensor]:
    """In fp32 at least, each with as many heads as the first."""
    return [each.to(_wide(each)).repeat_interleave(len(tensors[0]) // len(each), 0) for each in tensors]


def _scores(query: Tensor, key: Tensor, options: _Options) -> Tensor:
    """The last query and the last key are the same token."""
    scores = query @ key.mT * options.scale
    lead = key.shape[1] - query.shape[1]
    seen = torch.ones_like(scores[0], dtype=torch.bool).tril(lead).triu(lead - options.window + 1)
    return scores.masked_fill_(~seen, -torch.inf)


def _dropped(weights: Tensor, place: int, options: _Options) -> Tensor:
    """The same place drops the same elements, so backward needs no stored mask."""
    if not options.dropout:
        return weights
    generator = torch.Generator(weights.device).manual_seed(options.seed + place)
    kept = torch.rand(weights.shape, generator=generator, device=weights.device) >= options.dropout
    return weights * kept / (1 - options.dropout)


def _math_gradients(tensors: list[Tensor], place: int, options: _Options) -> list[Tensor]:
    groups = len(tensors[2])
    grad, query, key, value, output, sums = _ungrouped(tensors)
    weights = (_scores(query, key, options) - sums[..., None]).exp()
    of_weights = _dropped(grad @ value.mT, place, options)
    of_scores = weights * (of_weights - (grad * output).sum(-1, keepdim=True)) * options.scale
    shared = of_scores.mT @ query, _dropped(weights, place, options).mT @ grad
    return [of_scores @ key, *(each.unflatten(0, (groups, -1)).sum(1) for each in shared)]


def _widened(tensor: Tensor, like: Tensor) -> Tensor:
    """Flash attention takes one width, and latent attention has narrower values."""
    missing = like.shape[-1] - tensor.shape[-1]
    return F.pad(tensor, (0, missing)) if missing else tensor


def _varlen_arguments(cu_seqlens: Tensor, options: _Options) -> tuple[Any, ...]:
    return cu_seqlens, cu_seqlens, options.length, options.length, 0.0, True  # no dropout, and causal


def _flash(options: _Options) -> dict[str, Any]:
    left = options.window - 1 if options.window < options.length else -1
    return {"scale": options.scale, "window_size_left": left, "window_size_right": 0}


@cache
def _varlen_is_sound(
    device: torch.device, dtype: torch.dtype, heads: int, groups: int, width: int, values: int
) -> bool:
    """Whether this GPU has the kernel for these heads, and it agrees with plain arithmetic on a sample."""
    generator = torch.Generator().manual_seed(0)
    cu_seqlens = torch.tensor([0, 3, 150, 160, 320, 320, 320], dtype=torch.int32, device=device)
    query, key, value, grad = (
        torch.randn(320, *shape, generator=generator).to(device, dtype)
        for shape in ((heads, width), (groups, width), (groups, values), (heads, values))
    )

    def run(kernel: str, window: int) -> list[Tensor]:
        options = _Options(160, window, width**-0.5)
        output, sums = _attend(kernel, (query, key, value), cu_seqlens, options)
        grads = _differentiate(kernel, (query, key, value), (grad, output, sums), cu_seqlens, options)
        return [each.float() for each in (output, sums, *grads)]

    try:
        with torch.autocast(device.type, enabled=False):
            return all(
                found.shape == wanted.shape and bool((found - wanted).norm() < 0.03 * wanted.norm())
                for window in (160, 5)
                for found, wanted in zip(run("varlen", window), run("math", window), strict=True)
            )
    except RuntimeError:  # an older GPU, or a build without the kernel
        return False
