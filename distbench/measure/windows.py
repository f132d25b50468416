"""Reads sliding windows and chunks off the masks that attention really gets."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from distbench.measure.products import Product, is_attention, is_packed, scored_share
from distbench.runtime.fake import FakeTensor
from distbench.runtime.operators import name_of, named_arguments

_MASKED_BELOW = -5e3  # models add from -1e4 down to -inf
_PIECE_ELEMENTS = 2**21  # so that a long sequence's mask is read in little memory


class Windows:
    """Marks the products of attention, be it fused or written out, and lowers their `visible` share."""

    def __init__(self) -> None:
        self.found: set[int] = set()
        self._scores: tuple[Product, torch.Size] | None = None  # the last product, if it was batched
        self._mixing: Fraction | None = None  # the share of the product that follows a softmax

    def see(self, func: Any, args: Any, kwargs: Any, output: Any, product: Product | None) -> None:
        name = name_of(func)
        if product and is_attention(func):
            named = named_arguments(func, args, kwargs)
            product.scored = scored_share(func, args)
            if is_packed(func) and 0 < named["window"] < args[1].shape[-2]:
                self.found.add(named["window"])
            if (mask := named.get("attn_mask", named.get("attn_bias"))) is not None:
                product.visible = self._share(mask, keys=args[1].shape[-2])
        elif product:
            batched = name in ("bmm", "baddbmm")
            if batched and self._mixing:
                product.visible, product.scored = self._mixing, Fraction(1)
            self._scores, self._mixing = (product, output.shape) if batched else None, None
        elif name in ("_softmax", "_safe_softmax") and self._scores:
            (scoring, (_, queries, keys)), scores = self._scores, args[0]
            # An attention sink is one more column.
            if scores.dim() in (3, 4) and scores.shape[-2:] in ((queries, keys), (queries, keys + 1)):
                scoring.visible = self._mixing = self._share(scores[..., :keys], keys)
                scoring.scored = Fraction(1)

    def _share(self, mask: Tensor, keys: int) -> Fraction:
        if window := window_of(mask):
            self.found.add(window)
        return Fraction(window or keys, keys)


def window_of(mask: Tensor) -> int | None:
    """The most keys that one query sees, if the queries of its sequence see more between them.

    Under a causal mask, padding or a half-filled cache, one query sees all that any does.
    """
    if isinstance(mask, FakeTensor) or mask.dim() < 2 or mask.shape[-2] < 2:
        return None
    if mask.dim() == 4:
        mask = mask[:, -1]  # the head with the gentlest ALiBi slope
    mask = mask.detach().reshape(-1, *mask.shape[-2:])  # [sequences, queries, keys]
    widest = torch.zeros(len(mask), dtype=torch.long, device=mask.device)
    seen = torch.zeros_like(mask[:, 0], dtype=torch.bool)
    for piece in mask.split(max(1, _PIECE_ELEMENTS // seen.numel()), dim=1):
        visible = piece if piece.dtype == torch.bool else piece > _MASKED_BELOW
        widest = widest.maximum(visible.sum(-1).amax(-1))
        seen |= visible.any(1)
    return int((widest * (widest < seen.sum(-1))).max()) or None
