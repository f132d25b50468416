"""Models with parameters that never run, or only seem not to."""

import torch
import torch.nn.functional as F
from custom_models import WIDTH, Layer, Net
from ranks_pool import custom
from torch import nn

LINEAR = WIDTH * WIDTH + WIDTH


class Spare(Layer):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(3))


class Mixed(Net):
    """A part of each kind that looks idle and is not, and some that are."""

    def __init__(self, depth=2):
        super().__init__(Spare, depth)
        self.tower = nn.Sequential(Layer(), Layer()).requires_grad_(False)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.borrowed = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        self.tied = nn.Linear(WIDTH, WIDTH, bias=False)
        self.tied.weight = self.heads[0].weight

    def forward(self, x):
        x = x.to(self.heads[1].weight.dtype).type_as(self.heads[1].bias)
        return super().forward(F.linear(self.heads[0](x), self.borrowed.weight))


class Routed(Layer):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def act(self, x):
        x = self.branches[int(x.abs().sum() < 0)](self.experts[0](x))
        return self.second(x) if torch.distributed.get_rank() else self.first(x)


def routed():
    return Net(Routed, depth=1)


def one_odd_block(depth):
    model = Net(Spare, depth)
    model.layers[-1].act = lambda x, last=model.layers[-1]: x * last.spare.sum()
    return model


def own(build):
    return (*custom("plain"), f"model.build=idle_models.{build}")


def mixed_idle(depth=2):
    return 3 * LINEAR + 3 * depth, [*(f"layers.{index}.spare" for index in range(depth)), "tower", "heads.1"]
