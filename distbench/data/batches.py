"""Makes the batches of each kind of model. A batch depends only on the seed, its index and the dp_rank."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distbench.config.schema import TEXT_KINDS, Config
from distbench.data.corpus import MAX_TOKENS, corpus_notes, read_tokens
from distbench.errors import BadInput
from distbench.models.blueprint import import_function
from distbench.models.weights import mix_seed

Batch = dict[str, Any]
IGNORED_LABEL = -100
MASKED_SHARE = 0.15
PROMPT_TOKENS = 77  # the length of the CLIP text embedding that conditions a diffusion model
_UNTIMED_STEPS = 8  # an allowance for each arm's compiling, probes and profile
_FIRST_ORDINARY_TOKEN = 4  # padding and other special tokens lie below, and some models mask them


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
class Labelling:
    """Which of a batch's labels its loss averages over."""

    shifted: bool = False  # the loss predicts the next token, so it never reads the first label of a row
    ignored: int = IGNORED_LABEL  # as is every negative label

    @property
    def stand_in(self) -> int:
        """A label that counts."""
        return int(self.ignored == 0)

    def counts(self, labels: Tensor) -> Tensor:
        return (labels >= 0) & (labels != self.ignored)

    def count(self, batch: Batch) -> Tensor:
        return self.counts(batch["labels"][..., int(self.shifted) :]).sum()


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


# For each kind: its maker, and what one token is.
_KINDS: dict[str, tuple[Callable[[Draw], Batch], str]] = {
    "causal_lm": (_causal, "input token"),
    "masked_lm": (_masked, "input token"),
    "seq2seq_lm": (_seq2seq, "encoder token; the decoder gets as many again"),
    "speech_seq2seq": (_speech, "decoder token"),
    "audio_classification": (_audio_classes, "audio frame"),
    "image_text": (_image_text, "text token; each row also has one image"),
    "diffusion": (_diffusion, "latent pixel"),
}


@dataclass
class Batches:
    seed: int
    rows: int  # and the length, unless others are asked for
    length: int
    kind: str | None
    model: Any
    dp_size: int
    custom: Callable[..., Any] | None = None
    corpus: np.ndarray | None = None
    mask_token: int = _FIRST_ORDINARY_TOKEN - 1
    notes: list[str] = field(default_factory=list)

    @property
    def token_unit(self) -> str:
        return "position that is not padding" if self.custom else _KINDS[str(self.kind)][1]

    @property
    def vocabulary(self) -> int | None:
        """The logits of each token, if the batches are distbench's own and their rows are independent."""
        predicts_tokens = not self.custom and self.kind in (*TEXT_KINDS, "speech_seq2seq")
        return _text_config(self.model).vocab_size if predicts_tokens else None

    def make(self, index: int, dp_rank: int, rows: int | None = None, length: int | None = None) -> Batch:
        """The batch of micro-step `index` for that data-parallel rank, on the CPU."""
        rows, length = rows or self.rows, length or self.length
        generator = torch.Generator().manual_seed(mix_seed(self.seed, index, dp_rank))
        if self.custom:
            return self.custom(rows, length, generator)

        def tokens(count: int) -> Tensor:
            if self.corpus is None:
                vocabulary = _text_config(self.model).vocab_size
                low = min(_FIRST_ORDINARY_TOKEN, vocabulary - 1)
                return torch.randint(low, vocabulary, (rows, count), generator=generator)
            start = (index * self.dp_size + dp_rank) * rows * count
            window = self.corpus.take(range(start, start + rows * count), mode="wrap")
            return torch.tensor(window).view(rows, count)

        return _KINDS[str(self.kind)][0](Draw(self.model, rows, length, generator, tokens, self.mask_token))

    def tokens_read(self, config: Config) -> int:
        """How much of a text one step of all ranks takes."""
        row = config.seq_len * (2 if self.kind == "seq2seq_lm" else 1)
        return row * config.rows * config.grad_accum * self.dp_size

    def count_tokens(self, batch: Batch, length: int) -> int | None:
        """None if a custom batch has no dimension of that length, so that nothing can be called a token."""
        if not self.custom:
            return self.rows * length ** (2 if self.kind == "diffusion" else 1)
        mask = batch.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            return int(mask.count_nonzero())
        if isinstance(batch.get("input_ids"), Tensor):
            return batch["input_ids"].numel()
        shapes = [value.shape for value in batch.values() if isinstance(value, Tensor)]
        fits = any(shape[:2] in ((self.rows, length), (length, self.rows)) for shape in shapes)
        return self.rows * length if fits else None


def find_batches(config: Config, kind: str | None, module: nn.Module, dp_size: int) -> Batches:
    """Checks the length and the data file against the model."""
    model = getattr(module, "config", None)
    batches = Batches(config.seed, config.rows, config.seq_len, kind, model, dp_size)
    if path := config.model.batch:
        batches.custom = partial(_as_batch, path, import_function("model.batch", path))
        batches.make(0, 0)
        return batches
    if batches.model is None:
        raise BadInput("model.kind needs a module with a .config that has vocab_size; or set model.batch")
    _check_length(config, kind, module)
    if config.data != "synthetic":
        if kind not in TEXT_KINDS:
            raise BadInput(f"a {kind} model does not read text, so data must be synthetic")
        _load_corpus(batches, config)
    return batches


def _as_batch(path: str, make: Callable[..., Any], *arguments: Any) -> Batch:
    if not isinstance(batch := make(*arguments), Mapping):
        raise BadInput(f"{path} returned a {type(batch).__name__}, not a dict")
    return dict(batch)


def _text_config(model: Any) -> Any:
    return getattr(model, "text_config", None) or getattr(model, "encoder", None) or model


def _audio_frames(model: Any) -> int:
    if not hasattr(model, "num_mel_bins"):
        raise BadInput(f"of the speech models, only those like Whisper are supported, not {model.model_type}")
    return 2 * model.max_source_positions


def position_limit(module: nn.Module) -> int | None:
    text = _text_config(module.config)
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


def _load_corpus(batches: Batches, config: Config) -> None:
    if config.model.hub:
        from distbench.models.hub import load_tokenizer  # transformers takes seconds to import

        tokenizer = load_tokenizer(config.model)
        if tokenizer.mask_token_id is not None:
            batches.mask_token = tokenizer.mask_token_id

        def encode(text: str) -> list[int]:
            return tokenizer(text, add_special_tokens=False)["input_ids"]
    else:
        batches.notes.append("the model has no tokenizer, so each UTF-8 byte of the text is one token")

        def encode(text: str) -> list[int]:
            return list(text.encode())

    a_step = batches.tokens_read(config)
    wanted = a_step * (config.steps + len(config.arms) * (config.warmup + _UNTIMED_STEPS))
    corpus = read_tokens(Path(config.data).expanduser(), encode, min(wanted, MAX_TOKENS))
    batches.notes += corpus_notes(Path(config.data).expanduser())
    if len(corpus) < min(a_step, MAX_TOKENS):
        raise BadInput(
            f"{config.data} is too short: it has {len(corpus):,} tokens and one step needs {a_step:,}; "
            "lower batch_size or seq_len, or use a longer file"
        )
    if corpus.max() >= (vocabulary := _text_config(batches.model).vocab_size):
        raise BadInput(f"{config.data} has token {corpus.max()}, beyond the vocabulary of {vocabulary}")
    if len(corpus) < wanted:
        batches.notes.append(f"the text starts again if a run uses up its {len(corpus):,} tokens")
    batches.corpus = corpus
