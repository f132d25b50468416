"""Runs the `generate` of transformers on any model here, sharded or not."""

import dataclasses
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from distbench.config.schema import GENERATING_KINDS, Config, GenerateConfig
from distbench.data.draws import IGNORED_LABEL, Batch
from distbench.data.examples import EXAMPLE_IDS
from distbench.data.kinds import position_limit
from distbench.errors import BadInput
from distbench.models.layout import is_encoder_decoder

# transformers renamed it.
CACHE = (
    "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
)
_LAZY_INITIALIZATION = StaticLayer.lazy_initialization
_SPECIAL_TOKENS = ("bos_token_id", "decoder_start_token_id", "pad_token_id", "eos_token_id")


def make_generation_config(config: Config, module: nn.Module) -> transformers.GenerationConfig:
    """The user's settings, with the model's own special tokens for those that they leave unset."""
    settings = config.generate
    own = {key: _special_token(module, key) for key in _SPECIAL_TOKENS}
    if settings.eos_token_id is not None:
        own["eos_token_id"] = settings.eos_token_id
    ends = end_tokens(own["eos_token_id"])
    vocabulary = _vocabulary(module)
    if settings.eos_token_id is not None and max(ends) >= vocabulary:
        raise BadInput(f"generate.eos_token_id={max(ends)} is beyond the vocabulary of {vocabulary}")
    # Padding is masked, so any token will do, as long as it has an embedding.
    pads = (own["pad_token_id"], *ends, 0)
    own["pad_token_id"] = next(token for token in pads if token is not None and 0 <= token < vocabulary)
    encoder_decoder = is_encoder_decoder(module)
    if encoder_decoder and own["decoder_start_token_id"] is None and own["bos_token_id"] is None:
        raise BadInput(
            f"model={config.model.name} has no token to start its decoder with; "
            "set model.config.decoder_start_token_id"
        )
    longest = settings.max_new_tokens + (1 if encoder_decoder else config.seq_len)
    if (limit := position_limit(module)) and longest > limit:
        raise BadInput(
            f"the prompt and generate.max_new_tokens={settings.max_new_tokens} make {longest} tokens, "
            f"beyond the {limit} positions of model={config.model.name}"
        )
    return transformers.GenerationConfig(
        **(_search_settings(settings) | own),
        use_cache=True,
        cache_implementation="static",
        disable_compile=True,  # or on a GPU the eager arm would compile itself
    )


def check_can_generate(module: nn.Module, kind: str | None, name: str) -> None:
    if isinstance(module, transformers.PreTrainedModel):
        able = module.can_generate() and kind in GENERATING_KINDS
    else:
        able = getattr(module, "takes_cache", False)
    if not able:
        raise BadInput(f"model={name} cannot generate; use a causal or sequence-to-sequence model")


def _search_settings(settings: GenerateConfig) -> dict[str, Any]:
    given = {key: value for key, value in dataclasses.asdict(settings).items() if value is not None}
    return given | {"do_sample": settings.samples}


def _special_token(module: nn.Module, key: str) -> Any:
    sources = (getattr(module, "generation_config", None), module.config)
    return next((token for source in sources if (token := getattr(source, key, None)) is not None), None)


def _vocabulary(module: Any) -> int:
    config = module.config
    return (config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else config).vocab_size


def end_tokens(eos_token_id: int | list[int] | None) -> list[int]:
    return [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())


def make_prompts(batch: Batch, encoder_decoder: bool, pad: int) -> Batch:
    """The prompts of a decoder-only model are left-padded, from none in the first row to nearly half."""
    if encoder_decoder:
        return {key: batch[key] for key in ("input_ids", "input_features") if key in batch}
    tokens = batch["input_ids"]
    rows, length = tokens.shape
    padding = torch.arange(rows, device=tokens.device) * (length // 2) // rows
    mask = torch.arange(length, device=tokens.device) >= padding[:, None]
    return {"input_ids": tokens.masked_fill(~mask, pad), "attention_mask": mask.long()}


def example_prompts(batch: Batch, has_answers: bool, pad: int) -> Batch:
    """Each row's example up to its first answer, or all of it, left-padded."""
    tokens, length = batch["input_ids"], batch["input_ids"].shape[1]
    answered = (batch["labels"] != IGNORED_LABEL).cumsum(1) > 0
    padding = (answered if has_answers else batch[EXAMPLE_IDS] == 0).sum(1, keepdim=True)
    source = torch.arange(length, device=tokens.device) - padding
    mask = source >= 0
    return {
        "input_ids": tokens.gather(1, source * mask).masked_fill(~mask, pad),
        "attention_mask": mask.long(),
    }


def generator_of(module: nn.Module) -> Any:
    return module if isinstance(module, transformers.PreTrainedModel) else _Shell(module)


def generate(
    generator: Any, prompts: Batch, settings: transformers.GenerationConfig, **options: Any
) -> Tensor:
    """The new tokens alone. Not the model's own method: Whisper's wraps this one in a loop over audio."""
    with torch.no_grad(), mock.patch.object(StaticLayer, "lazy_initialization", _initialize_layer):
        sequences = transformers.GenerationMixin.generate(
            generator, **prompts, generation_config=settings, **options
        )
    return sequences[:, 1 if is_encoder_decoder(generator) else prompts["input_ids"].shape[1] :]


def _initialize_layer(layer: Any, key_states: Tensor, value_states: Tensor) -> None:
    """Keeps the values' dtype. transformers 5.17 gives them that of the keys, which differs under amp."""
    _LAZY_INITIALIZATION(layer, key_states, value_states)
    if layer.values.dtype != value_states.dtype:
        keys = layer.keys
        _LAZY_INITIALIZATION(layer, key_states.to(value_states.dtype), value_states)
        layer.keys = keys


class _Shell(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Lends `generate` to a plain module whose forward takes a mask, positions and a cache."""

    _supports_sdpa = True

    def __init__(self, inner: Any) -> None:
        depth, vocabulary = len(inner.blocks), inner.config.vocab_size
        super().__init__(transformers.PreTrainedConfig(num_hidden_layers=depth, vocab_size=vocabulary))
        self.inner = inner

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = kwargs[CACHE]
        if attention_mask is None or attention_mask.dim() == 2:  # only a static cache gets a ready mask
            shape_only = torch.empty(*input_ids.shape, 0, device=input_ids.device)
            attention_mask = transformers.masking_utils.create_causal_mask(
                self.config, shape_only, attention_mask, **{CACHE: cache}
            )
        output = self.inner(input_ids, attention_mask=attention_mask, position_ids=position_ids, cache=cache)
        return CausalLMOutputWithPast(logits=output["logits"], **{CACHE: output["cache"]})
