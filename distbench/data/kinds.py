"""What the batch of each kind of model holds, and which lengths the model takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distbench.config.schema import Config
from distbench.errors import BadInput

Batch = dict[str, Any]
IGNORED_LABEL = -100
MASKED_SHARE = 0.15
PROMPT_TOKENS = 77  # the length of the CLIP text embedding that conditions a diffusion model


@dataclass(frozen=True)
class Draw:
    """What a maker of batches draws on."""

    model: Any  # the model's own config
    rows: int
    length: int
    generator: torch.Generator
    tokens: Callable[[int], Tensor]  # rows of that many tokens
    mask_token: int

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.rows, *shape, generator=self.generator)


@dataclass(frozen=True)
class Kind:
    make: Callable[[Draw], Batch]
    token_unit: str  # what one token is
    row_tokens: Callable[[int], int] = lambda length: length
    notes: tuple[str, ...] = ()


def _causal(draw: Draw) -> Batch:
    tokens = draw.tokens(draw.length)
    return {"input_ids": tokens, "labels": tokens}


def _masked(draw: Draw) -> Batch:
    tokens = draw.tokens(draw.length)
    # The same number in each row, so that the mean over ranks is the mean over tokens.
    ranking = torch.rand(tokens.shape, generator=draw.generator).argsort()
    masked = ranking < max(1, round(MASKED_SHARE * draw.length))
    labels = tokens.masked_fill(~masked, IGNORED_LABEL)
    return {"input_ids": tokens.masked_fill(masked, draw.mask_token), "labels": labels}


def _targets(draw: Draw, labels: Tensor) -> Batch:
    start = getattr(draw.model, "decoder_start_token_id", None) or 0
    shifted = torch.cat([torch.full((draw.rows, 1), start), labels[:, :-1]], dim=1)
    return {"decoder_input_ids": shifted, "labels": labels.contiguous()}


def _seq2seq(draw: Draw) -> Batch:
    source, continuation = draw.tokens(2 * draw.length).chunk(2, dim=1)
    return {"input_ids": source.contiguous(), **_targets(draw, continuation)}


def _speech(draw: Draw) -> Batch:
    features = draw.normal(draw.model.num_mel_bins, _audio_frames(draw.model))
    return {"input_features": features, **_targets(draw, draw.tokens(draw.length))}


def _audio_classes(draw: Draw) -> Batch:
    labels = torch.randint(draw.model.num_labels, (draw.rows,), generator=draw.generator)
    return {"input_features": draw.normal(draw.model.num_mel_bins, draw.length), "labels": labels}


def _image_text(draw: Draw) -> Batch:
    vision = draw.model.vision_config
    pixels = draw.normal(vision.num_channels, vision.image_size, vision.image_size)
    tokens = draw.tokens(draw.length)
    tokens[:, -1] = draw.model.text_config.eos_token_id  # the text is pooled there
    return {"input_ids": tokens, "pixel_values": pixels, "return_loss": True}


def _diffusion(draw: Draw) -> Batch:
    return {
        "sample": draw.normal(draw.model.in_channels, draw.length, draw.length),
        "timestep": torch.randint(1000, (draw.rows,), generator=draw.generator),
        "encoder_hidden_states": draw.normal(PROMPT_TOKENS, draw.model.cross_attention_dim),
        "labels": draw.normal(draw.model.out_channels, draw.length, draw.length),
    }


_KINDS = {
    "causal_lm": Kind(_causal, "input token"),
    "masked_lm": Kind(_masked, "input token"),
    "seq2seq_lm": Kind(_seq2seq, "encoder token; the decoder gets as many again"),
    "speech_seq2seq": Kind(_speech, "decoder token"),
    "audio_classification": Kind(_audio_classes, "audio frame"),
    "image_text": Kind(_image_text, "text token; each row also has one image"),
    "diffusion": Kind(_diffusion, "latent pixel", lambda length: length**2),
}


def find_kind(config: Config, kind: str, module: nn.Module) -> Kind:
    """Raises BadInput if the model does not take this length."""
    if kind not in _KINDS:
        raise BadInput(f"model.kind={kind} has no batches so far")
    _check_length(config, kind, module)
    return _KINDS[kind]


def text_config(model: Any) -> Any:
    return getattr(model, "text_config", None) or getattr(model, "encoder", None) or model


def _audio_frames(model: Any) -> int:
    if not hasattr(model, "num_mel_bins"):
        raise BadInput(f"of the speech models, only those like Whisper are supported, not {model.model_type}")
    return 2 * model.max_source_positions


def position_limit(module: nn.Module) -> int | None:
    text = text_config(module.config)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    for name, part in module.named_modules():
        # RoBERTa and its kin count positions from after the padding token.
        if name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            return part.weight.shape[0] - part.padding_idx - 1
    return limit if limit and limit > 0 else None


def _check_length(config: Config, kind: str | None, module: nn.Module) -> None:
    asked, model = f"seq_len={config.seq_len}", f"model={config.model.name}"
    if kind == "audio_classification":
        if config.seq_len != _audio_frames(module.config):
            raise BadInput(f"{asked}: {model} takes exactly {_audio_frames(module.config)} audio frames")
    elif (limit := position_limit(module)) and config.seq_len > limit:
        raise BadInput(f"{asked} is beyond the {limit} positions of {model}")
    axes = getattr(module.config, "axial_pos_shape", None)
    if axes and config.trains and config.seq_len != math.prod(axes):
        raise BadInput(f"{asked}: {model} trains only on the {math.prod(axes)} positions of axial_pos_shape")
    if kind == "speech_seq2seq":
        _audio_frames(module.config)
    if kind == "causal_lm" and config.seq_len < 2:
        raise BadInput(f"{asked} leaves no next token to predict; use 2 or more")
    if kind == "image_text" and config.rows < 2 and config.trains:
        raise BadInput(f"the contrastive loss of {model} needs batch_size of 2 or more")
