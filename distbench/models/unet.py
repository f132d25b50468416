"""The conditional UNet of diffusers, with the noise-prediction loss that trains it."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from distbench.errors import BadInput, unknown


class Denoiser(nn.Module):
    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.config = unet.config

    def forward(
        self, sample: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        noise = self.unet(sample, timestep, encoder_hidden_states).sample
        if labels is None:
            return {"sample": noise}
        return {"loss": F.mse_loss(noise.float(), labels.float()), "sample": noise}


def build(**config: Any) -> Denoiser:
    try:
        from diffusers import UNet2DConditionModel
    except ModuleNotFoundError as error:
        raise BadInput("this model needs diffusers: pip install diffusers") from error
    known = inspect.signature(UNet2DConditionModel).parameters
    for key in config.keys() - known.keys():
        raise unknown("model.config key", key, known)
    return Denoiser(UNet2DConditionModel(**config))
