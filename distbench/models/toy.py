"""A residual MLP: the quickest model to launch, and an example for model=custom."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEATURES = 32


@dataclass(frozen=True)
class ToyConfig:
    width: int
    layers: int


class ToyBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.down(F.gelu(self.up(hidden)))


class Toy(nn.Module):
    def __init__(self, config: ToyConfig) -> None:
        super().__init__()
        self.config = config
        self.project = nn.Linear(FEATURES, config.width)
        self.blocks = nn.Sequential(*(ToyBlock(config.width) for _ in range(config.layers)))
        self.head = nn.Linear(config.width, FEATURES)

    def forward(self, features: Tensor, targets: Tensor) -> dict[str, Tensor]:
        prediction = self.head(self.blocks(self.project(features)))
        return {"loss": F.mse_loss(prediction.float(), targets.float()), "prediction": prediction}


def build(**config: Any) -> Toy:
    return Toy(ToyConfig(**config))


def batch(batch_size: int, seq_len: int, generator: torch.Generator) -> dict[str, Tensor]:
    features = torch.randn(batch_size, seq_len, FEATURES, generator=generator)
    return {"features": features, "targets": features.flip(-1).tanh()}
