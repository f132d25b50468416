"""The batches of image classifiers and of vision-language models, from their configs alone."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distbench.config.schema import Config
from distbench.data import images
from distbench.data.draws import IGNORED_LABEL, Batch, Draw, Kind, targets
from distbench.data.images import Image, Pixels
from distbench.data.rehearsal import Rehearsal, Unsuited
from distbench.errors import BadInput, first_line

CLASSIFIED_SIDE, DESCRIBED_SIDE = 224, 448  # in pixels, where the config names no size
_LEAST_TEXT = 4  # tokens in a row beside its image: two that may mark it, and two with a label
_MEDIA_TOKEN = re.compile(r".*(image|img|video|vision|audio|boi|eoi|boa|eoa).*_(id|index)")
_STARTS = ("vision_start_token_id", "image_start_token_id", "boi_token_id")
_ENDS = ("vision_end_token_id", "image_end_token_id", "eoi_token_id")
_TEXT_ALONE = "model.kind=causal_lm runs its language model on text alone"


class NoRoomForImage(BadInput):
    def __init__(self, message: str, image_tokens: int = 0) -> None:
        super().__init__(message)
        self.image_tokens = image_tokens


def find_classification(config: Config, module: Any) -> Kind:
    model, arguments = module.config, images.arguments_of(module)
    if config.compile.dynamic:
        raise BadInput("compile.dynamic varies the length, and an image classifier has none")
    image = images.own_image(model, CLASSIFIED_SIDE)
    offered: list[Callable[[Draw], Batch]] = [*images.layouts(arguments, model, image)]
    unit = f"image of {image}"
    if not offered and "input_ids" in arguments:  # each pixel is a token that names its colour
        offered, unit = [_colours], f"image of {model.max_position_embeddings} pixels"
    rehearsal = Rehearsal(module, config.trains)

    def checked(pixels: Callable[[Draw], Batch]) -> Callable[[Draw], Batch]:
        rehearsal.check(make := partial(_classified, pixels), min(config.rows, 2), 1)
        return make

    make = _first_that_runs([partial(checked, each) for each in offered], rehearsal, "use model=custom")
    ignored = f"seq_len={config.seq_len} has no effect: a row is one image, whose size model.config sets"
    return Kind(make, unit, lambda _: 1, (ignored,) * (config.seq_len != 1), has_length=False)


def _colours(draw: Draw) -> Batch:
    shape = draw.rows, draw.model.max_position_embeddings
    return {"input_ids": torch.randint(draw.model.vocab_size - 1, shape, generator=draw.generator)}


def _classified(pixels: Callable[[Draw], Batch], draw: Draw) -> Batch:
    model, batch = draw.model, pixels(draw)
    if model.problem_type == "multi_label_classification":
        return batch | {"labels": (draw.normal(model.num_labels) > 0).float()}
    if model.problem_type == "regression" or model.num_labels == 1:
        return batch | {"labels": draw.normal(model.num_labels)}
    return batch | {"labels": torch.randint(model.num_labels, (draw.rows,), generator=draw.generator)}


@dataclass(frozen=True)
class _Described:
    """Makes rows of one image, and of text after it."""

    pixels: Pixels
    image_tokens: int  # 0 if the image takes no place in the row, as with cross-attention

    def encodes_image_alone(self, model: Any) -> bool:
        return "input_ids" not in self.pixels.arguments or (_has_encoder(model) and not self.image_tokens)

    def __call__(self, draw: Draw) -> Batch:
        model, batch = draw.model, self.pixels(draw)
        if self.encodes_image_alone(model):
            return batch | targets(draw, _plain_text(draw))
        tokens, place = _plain_text(draw), torch.arange(draw.length).repeat(draw.rows, 1)
        is_image = (place >= 1) & (place <= self.image_tokens)
        if self.image_tokens:
            for names, where in ((_STARTS, place == 0), (_ENDS, place == self.image_tokens + 1)):
                if (marker := _token(model, *names)) is not None and marker < draw.vocabulary:
                    tokens = tokens.masked_fill(where, marker)
            if (placeholder := _token(model, "image_token_id", "image_token_index")) is not None:
                tokens = tokens.masked_fill(is_image, placeholder)
        is_answer = place > self.image_tokens + bool(self.image_tokens)
        # Gemma 3, which has a token to begin an image, marks the image. PaliGemma marks the answer.
        types = is_answer if _token(model, "boi_token_id") is None else is_image
        companions = {
            "token_type_ids": types.long(),
            "mm_token_type_ids": is_image.long(),
            "moe_mm_token_type_ids": is_image.long(),
            "image_embeds_position_mask": is_image.long(),
            "qformer_input_ids": torch.ones(draw.rows, 1, dtype=torch.long),
        }
        batch |= {"input_ids": tokens} | {
            name: companions[name] for name in sorted(self.pixels.arguments & {*companions})
        }
        if _has_encoder(model):
            return batch | targets(draw, _plain_text(draw))
        return batch | {"labels": tokens.masked_fill(~is_answer, IGNORED_LABEL)}


def _plain_text(draw: Draw) -> Tensor:
    """Random tokens, of which none stands for an image, a video or a sound."""
    settings = (item for config in _configs(draw.model) for item in vars(config).items())
    special = {value for key, value in settings if _MEDIA_TOKEN.fullmatch(key) and isinstance(value, int)}
    ordinary = next(token for token in range(draw.vocabulary - 1, -1, -1) if token not in special)
    tokens = draw.tokens(draw.length)
    return tokens.masked_fill(torch.isin(tokens, torch.tensor(sorted(special), dtype=torch.long)), ordinary)


def _configs(model: Any) -> Iterator[Any]:
    yield model
    for name in model.sub_configs:
        if hasattr(part := getattr(model, name, None), "sub_configs"):
            yield from _configs(part)


def _token(model: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for config in _configs(model) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _has_encoder(model: Any) -> bool:
    return any(config.is_encoder_decoder for config in _configs(model))


def find_description(config: Config, module: Any) -> Kind:
    """`seq_len` is the whole row, with the positions that its image fills."""
    if config.generates:
        raise BadInput(f"task=generate takes no images; {_TEXT_ALONE}")
    model, arguments, shortest = module.config, images.arguments_of(module), min(config.lengths)
    rehearsal, largest = Rehearsal(module, config.trains), images.own_image(model, DESCRIBED_SIDE)
    sizes = _sizes(largest, model) if images.takes_any_size(arguments, model) else [largest]

    def checked(pixels: Pixels, in_row: bool) -> _Described:
        for image in sizes:
            rows = _Described(replace(pixels, image=image), 1)
            tokens = rehearsal.image_tokens(rows, 1 + _LEAST_TEXT) if in_row else 0
            if 2 * tokens <= shortest:
                break
        rehearsal.check(rows := replace(rows, image_tokens=tokens), min(config.rows, 2), tokens + _LEAST_TEXT)
        return rows

    in_row = [True, False] if _takes_placeholders(model, arguments) else [False]
    ways = [
        partial(checked, pixels, each)
        for each in in_row
        for pixels in images.layouts(arguments, model, largest)
    ]
    rows: _Described = _first_that_runs(ways, rehearsal, _TEXT_ALONE)
    if shortest < (least := rows.image_tokens + _LEAST_TEXT):
        asked = f"seq_len={config.seq_len}" + ", which compile.dynamic halves," * config.compile.dynamic
        raise NoRoomForImage(
            f"{asked} is too short: an image fills {rows.image_tokens:,} positions of a row, "
            f"so the length must be {least:,} or more",
            rows.image_tokens,
        )
    image = rows.pixels.image
    shrunk = f"the image has {image} instead of {sizes[0]}, so that it fills at most half of seq_len"
    return Kind(rows, _unit(rows, model), notes=(shrunk,) * (image != sizes[0]), min_length=least)


def _takes_placeholders(model: Any, arguments: set[str]) -> bool:
    named = _token(model, "image_token_id", "image_token_index") is not None
    return "input_ids" in arguments and (named or "image_embeds_position_mask" in arguments)


def _sizes(largest: Image, model: Any) -> list[Image]:
    """Halves the sides, down to the image that is a single token."""
    unit = largest.patch * images.merged_patches(model)
    most = max(1, min(largest.height, largest.width) // unit)
    sides = (unit * (most >> halvings) for halvings in range(most.bit_length()))
    return [replace(largest, height=side, width=side) for side in sides]


def _unit(rows: _Described, model: Any) -> str:
    image = rows.pixels.whole(model)
    if rows.encodes_image_alone(model):
        return f"decoder token; each row also has one image of {image}"
    token = "encoder token" if _has_encoder(model) else "input token"
    places = f"{rows.image_tokens} of each row stand for" if rows.image_tokens else "each row also has"
    return f"{token}; {places} one image of {image}" + ", and the decoder gets as many again" * _has_encoder(
        model
    )


def _first_that_runs(ways: Sequence[Callable[[], Any]], rehearsal: Rehearsal, advice: str) -> Any:
    """Refuses with the fault of the way that got furthest."""
    causes = [(-1, "its forward takes no image in a known way")]
    for way in ways:
        start = rehearsal.operators
        try:
            return way()
        except Unsuited as error:
            causes.append((rehearsal.operators - start, str(error)))
        except Exception as error:  # a model's code may raise anything on a layout that is not its own
            cause = f"it raises {type(error).__name__}: {first_line(error, 120)}"
            causes.append((rehearsal.operators - start, cause))
    cause = max(causes, key=lambda each: each[0])[1]
    raise BadInput(f"no batch with images was found for {rehearsal.name}, since {cause}; {advice}")
