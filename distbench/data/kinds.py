"""What the batch of each kind of model holds, and which lengths the model takes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from distbench.config.schema import Config
from distbench.data import vision
from distbench.data.draws import IGNORED_LABEL, Batch, Draw, Kind, targets, text_config
from distbench.errors import BadInput

MASKED_SHARE = 0.15
PROMPT_TOKENS = 77  # the length of the CLIP text embedding that conditions a diffusion model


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


def _seq2seq(draw: Draw) -> Batch:
    source, continuation = draw.tokens(2 * draw.length).chunk(2, dim=1)
    return {"input_ids": source.contiguous(), **targets(draw, continuation)}


def _speech(draw: Draw) -> Batch:
    features = draw.normal(draw.model.num_mel_bins, _audio_frames(draw.model))
    return {"input_features": features, **targets(draw, draw.tokens(draw.length))}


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
    if kind == "image_classification":
        return vision.find_classification(config, module)
    _check_length(config, kind, module)
    found = vision.find_description(config, module) if kind == "image_text_to_text" else _KINDS[kind]
    if config.model.max_seq_len and config.seq_len > (limit := position_limit(module) or math.inf):
        note = (
            f"seq_len is beyond the {limit:,} positions of the model's config, as model.max_seq_len allows; "
            "the positions are not rescaled, which bears on the loss alone"
        )
        return replace(found, notes=(*found.notes, note))
    return found


def kind_for_data(config: Config, kind: str | None) -> str | None:
    """A data file has no images, so a vision-language model reads it as a language model."""
    return "causal_lm" if kind == "image_text_to_text" and config.data != "synthetic" else kind


def with_true_length(config: Config, maker: Kind | None) -> Config:
    """Puts into the config what only the batches know of the length, so that nothing shortens it too far."""
    if maker and not maker.has_length:
        return replace(config, seq_len=1)
    least = max(config.model.min_seq_len, maker.min_length if maker else 1)
    return replace(config, model=replace(config.model, min_seq_len=least))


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
    elif 0 < (limit := max(config.model.max_seq_len or 0, position_limit(module) or 0)) < config.seq_len:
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
