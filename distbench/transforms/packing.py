"""Hands a batch of padded or packed examples to the model, so that each example attends only to itself."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from distbench.compile.router_logits import collects_router_logits
from distbench.config.schema import Config
from distbench.data.draws import text_config
from distbench.data.examples import EXAMPLE_IDS
from distbench.data.kinds import kind_for_data
from distbench.data.packing import resolve_packing
from distbench.errors import BadInput
from distbench.transforms.attention import is_of_transformers
from distbench.transforms.transform import Site, Transform

DENSE_MASK = "a dense mask"
_ATTENDING_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def choose(config: Config, draft: Site) -> Transform | None:
    packing, kind = resolve_packing(config)[1], kind_for_data(config, config.model.kind)
    if packing == "stream" or kind not in (None, "causal_lm"):  # the batches refuse other kinds
        return None
    notes = _note_on_positions(draft.module, config.seq_len)
    if packing == "pad":
        return Transform(partial(_apply_padding, config.trains), notes=notes)
    if obstacle := _why_examples_would_mix(draft.module):
        name = config.model.label
        raise BadInput(f"packing=pack cannot keep the examples of {name} apart: {obstacle}; use packing=pad")
    if not is_of_transformers(draft.module):
        return Transform(_apply_own_packing)
    from distbench.transforms import packed_masks  # transformers takes seconds to import

    changes = []
    if (way := packed_masks.find_way(draft.module, config)) == "apart":
        changes.append("sdpa runs on each packed example by itself, in place of a mask of the whole row")
    elif way == "masked":
        notes.append(
            f"this model's attention keeps packed examples apart by {DENSE_MASK} of {config.seq_len:,} x "
            f"{config.seq_len:,} a row, and so works out the scores between examples too"
        )
    return Transform(lambda site: packed_masks.apply(site.module), changes=changes, notes=notes)


def _note_on_positions(module: Any, length: int) -> list[str]:
    text = text_config(getattr(module, "config", None))
    rope = getattr(text, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") or length
    if rope.get("rope_type") != "longrope" or length <= short:
        return []
    return [
        f"LongRoPE scales a whole batch by its last position, so beyond seq_len={short} a short example may "
        "have another loss than it has alone, and fail the check"
    ]


def _why_examples_would_mix(module: Any) -> str | None:
    """Attention can be told where an example begins. Any other path along the row cannot."""
    takes = inspect.signature(module.forward).parameters
    if not is_of_transformers(module):
        return (
            None
            if {"position_ids", "cu_seqlens"} <= takes.keys()
            else ("its forward does not take position_ids and cu_seqlens")
        )
    return why_tokens_mix(module)


def why_tokens_mix(module: Any) -> str | None:
    """What a model of transformers has that works along the row, apart from attention and `position_ids`."""
    if module.config.is_encoder_decoder:
        return "it is no causal language model"
    for path, part in module.named_modules():
        if isinstance(part, nn.Conv1d | nn.RNNBase | nn.RNNCellBase):
            return f"{path} is a {type(part).__name__}, which carries state along the row"
        if path.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            return "its positions do not count from 0"
    for kind in getattr(module.config.get_text_config(), "layer_types", None) or ():
        if kind not in _ATTENDING_LAYERS:
            return f"its {kind} layers are no plain attention, and may carry state along the row"
    if getattr(module, "_is_stateful", False):
        return "it has recurrent layers, which carry state along the row"
    if "position_ids" not in inspect.signature(module.forward).parameters:
        return "it takes no position_ids, so it counts its positions from the start of what it is given"
    return None


def _apply_padding(trains: bool, site: Site) -> None:
    """Under a causal mask no token sees the padding on its right, so attention gets no mask of it.

    With one, transformers would build a dense mask for some batches and none for others.
    """
    module, balances = site.module, trains and collects_router_logits(site.module)

    def adapt(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if (ids := kwargs.pop(EXAMPLE_IDS, None)) is None:  # as in generation
            return None
        # A router's auxiliary loss must leave the padding out.
        return args, kwargs | ({"attention_mask": (ids > 0).long()} if balances else {})

    module.register_forward_pre_hook(adapt, with_kwargs=True)
    if balances and (decoder := getattr(module, "base_model", module)) is not module:
        decoder.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )


def _apply_own_packing(site: Site) -> None:
    def adapt(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {key: value for key, value in kwargs.items() if key != EXAMPLE_IDS}

    site.module.register_forward_pre_hook(adapt, with_kwargs=True)
