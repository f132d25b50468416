"""The ways in which models of transformers take an image, as their image processors would lay it out.

A layout is offered where the forward has its arguments. Running the model shows which one is right.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.data.draws import Batch, Draw

_VISION_CONFIGS = ("vision_config", "vq_config", "encoder")


@dataclass(frozen=True)
class Image:
    """One square image, unless the model's config gives two sides."""

    height: int
    width: int
    channels: int
    patch: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.height // self.patch, self.width // self.patch

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    def __str__(self) -> str:
        return f"{self.height} x {self.width} pixels"


def setting(model: Any, *names: str, default: Any = None) -> Any:
    """The first of those keys that the config of the vision tower has, or else the model's own."""
    configs = [model]
    while inner := next(filter(None, (getattr(configs[0], name, None) for name in _VISION_CONFIGS)), None):
        configs.insert(0, inner)
    values = (getattr(config, name, None) for config in configs for name in names)
    return next((value for value in values if value is not None), default)


def arguments_of(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def own_image(model: Any, side: int) -> Image:
    """The image that the config names, or one with that side."""
    size = setting(model, "image_size", "resolution", default=side)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    channels = setting(model, "num_channels", "in_channels", "in_chans", default=3)
    values = setting(model, "patch_embed_hidden_size", default=channels)  # of a patch, for want of its side
    patch = setting(model, "model_patch_size", "patch_size", default=math.isqrt(values // channels))
    return Image(height, width, channels, patch if isinstance(patch, int) else patch[-1])


def takes_any_size(arguments: set[str], model: Any) -> bool:
    """Whether the forward is told the size of each image. A model that cuts it into tiles has a fixed one."""
    told = {"image_grid_thw", "image_grid_hw", "image_position_ids", "spatial_shapes", "target_sizes"}
    sized = "image_sizes" in arguments and hasattr(getattr(model, "vision_config", None), "rope_parameters")
    return bool(arguments & {*told, "flattened_patches", "image_patches"}) or sized


def merged_patches(model: Any) -> int:
    """How many patches along each side become one token, which the sides must be a multiple of."""
    names = ("spatial_merge_size", "merge_size", "pooling_kernel_size", "downsample_factor")
    merge = setting(model, *names, default=4)
    return merge if isinstance(merge, int) else 4


@dataclass(frozen=True)
class Pixels:
    """Makes the image of each row, in one layout."""

    layout: Callable[[Image, Draw], Batch]
    arguments: set[str]
    image: Image  # or one tile of it

    def __call__(self, draw: Draw) -> Batch:
        """A layout gives every name that a value may have, and the model gets those that it takes."""
        return {
            name: value for name, value in self.layout(self.image, draw).items() if name in self.arguments
        }

    def whole(self, model: Any) -> Image:
        height, width = (
            _least_tiles(model) if self.layout is _tiles else (self.image.height, self.image.width)
        )
        return replace(self.image, height=height, width=width)


def layouts(arguments: set[str], model: Any, image: Image) -> list[Pixels]:
    """The likeliest comes first."""
    tiled = bool(getattr(model, "image_grid_pinpoints", None))
    offered = (layout for needs, layout in _LAYOUTS if needs in arguments and (tiled or layout is not _tiles))
    return [Pixels(layout, arguments, image) for layout in offered]


def _each_row(draw: Draw, *values: int) -> Tensor:
    return torch.tensor([values] * draw.rows)


def _plain(image: Image, draw: Draw) -> Batch:
    pixels = draw.normal(image.channels, image.height, image.width)
    batch = {"pixel_values": pixels, "pixel_values_images": pixels}
    if side := getattr(getattr(draw.model, "high_res_vision_config", None), "image_size", None):
        batch["high_res_pixel_values"] = draw.normal(image.channels, side, side)
    return batch


def _sized(image: Image, draw: Draw) -> Batch:
    return _plain(image, draw) | {"image_sizes": _each_row(draw, image.height, image.width)}


def _one_tile(image: Image, draw: Draw) -> Batch:
    real = torch.ones(draw.rows, 1, dtype=torch.bool)
    return _one_of_several(image, draw) | {"pixel_attention_mask": real}


def _least_tiles(model: Any) -> tuple[int, int]:
    return min(model.image_grid_pinpoints, key=math.prod)


def _one_of_several(image: Image, draw: Draw) -> Batch:
    """A row could have several images."""
    return {
        "pixel_values": draw.normal(1, image.channels, image.height, image.width),
        "image_attention_mask": torch.ones(draw.rows, draw.length, 1, dtype=torch.bool),
    }


def _tiles(image: Image, draw: Draw) -> Batch:
    """The whole image, and then the tiles of the smallest resolution that the model knows."""
    height, width = _least_tiles(draw.model)
    tiles = 1 + -(-height // image.height) * -(-width // image.width)
    return {
        "pixel_values": draw.normal(tiles, image.channels, image.height, image.width),
        "image_sizes": _each_row(draw, height, width),
    }


def _padded_tiles(image: Image, draw: Draw) -> Batch:
    """The first aspect ratio, which is a single tile. The tower runs on the padding too."""
    tiles = setting(draw.model, "max_num_tiles")
    real = (torch.arange(tiles) == 0).long()
    return {
        "pixel_values": draw.normal(1, tiles, image.channels, image.height, image.width),
        "aspect_ratio_ids": _each_row(draw, 1),
        "aspect_ratio_mask": real.repeat(draw.rows, 1, 1),
        "cross_attention_mask": real.repeat(draw.rows, draw.length, 1, 1),
    }


def _listed_patches(image: Image, draw: Draw, flat: bool = True) -> Batch:
    """The patches of all images in one list. A still image is repeated for each frame of a patch."""
    frames = setting(draw.model, "temporal_patch_size", "patch_temporal", default=1)
    shape = [image.channels * frames * image.patch**2] if flat else [image.channels, image.patch, image.patch]
    return {
        "pixel_values": draw.normal(image.patches, *shape).flatten(0, 1),
        "image_grid_thw": _each_row(draw, 1, *image.grid),
        "image_grid_hw": _each_row(draw, *image.grid),
        "image_merge_sizes": torch.ones(draw.rows, dtype=torch.long),
    }


def _rows_of_patches(image: Image, draw: Draw) -> Batch:
    patches = draw.normal(image.patches, image.channels * image.patch**2)
    places = torch.cartesian_prod(*map(torch.arange, image.grid)).repeat(draw.rows, 1, 1)
    return {
        "pixel_values": patches,
        "image_patches": patches,
        "flattened_patches": torch.cat([places + 1.0, patches], -1),  # 0 would be padding
        "image_position_ids": places.flip(-1),
        "spatial_shapes": _each_row(draw, *image.grid),
        "pixel_attention_mask": torch.ones(draw.rows, image.patches, dtype=torch.bool),
    }


def _pooled_patches(image: Image, draw: Draw) -> Batch:
    """One crop, of which the model is told which four patches make each token."""
    height, width = image.grid
    places = F.pad(torch.arange(image.patches).view(height, width), (0, width % 2, 0, height % 2), value=-1)
    squares = places.unfold(0, 2, 2).unfold(1, 2, 2)
    return {
        "pixel_values": draw.normal(image.patches, image.channels * image.patch**2),
        "image_token_pooling": squares.reshape(-1, 4).repeat(draw.rows, 1),
        "image_grids": _each_row(draw, *squares.shape[:2], 0, 0),
        "image_num_crops": torch.ones(draw.rows, dtype=torch.long),
    }


def _strip_of_patches(image: Image, draw: Draw) -> Batch:
    """The patches of all images side by side."""
    strips = draw.normal(image.channels, image.patch, image.patches * image.patch)
    return {
        "pixel_values": torch.cat(strips.unbind(), -1)[None],
        "target_sizes": _each_row(draw, *image.grid),
    }


# Each with the argument of the forward that calls for it.
_LAYOUTS: list[tuple[str, Callable[..., Batch]]] = [
    ("image_grid_thw", _listed_patches),
    ("image_grid_thw", partial(_listed_patches, flat=False)),
    ("image_grid_hw", _listed_patches),
    ("image_position_ids", _rows_of_patches),
    ("spatial_shapes", _rows_of_patches),
    ("image_patches", _rows_of_patches),
    ("flattened_patches", _rows_of_patches),
    ("image_token_pooling", _pooled_patches),
    ("target_sizes", _strip_of_patches),
    ("aspect_ratio_ids", _padded_tiles),
    ("image_sizes", _tiles),
    ("image_sizes", _sized),
    ("pixel_values", _plain),
    ("pixel_values_images", _plain),
    ("pixel_values", _one_of_several),
    ("pixel_attention_mask", _one_tile),
]
