"""Modules in which one cause of slowness is planted. Their times are set by the clock, not by the machine."""

import time

import torch
import torch.distributed as dist
from custom_models import WIDTH, Layer, Net
from torch import nn
from torch.distributed.fsdp import FSDPModule


def busy_for(seconds):
    end, square = time.perf_counter() + seconds, torch.ones(200, 200)
    while time.perf_counter() < end:
        square @ square


class Busy(Net):
    def forward(self, x):
        busy_for(self.seconds())
        return super().forward(x)

    def seconds(self):
        return 0.5


def healthy():
    return Busy()


def straggling():
    class Uneven(Busy):
        def seconds(self):
            return 0.1 + 0.3 * dist.get_rank()

    return Uneven()


class Table(Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(100_000, WIDTH))

    def forward(self, x):
        return super().forward(x) + self.table[0]


def wide():
    """Many parameters and hardly any arithmetic, so updating them is nearly all that a step does."""
    return Net(Table)


class SlowLink:
    """FSDP's all-gather, sent through gloo again and again for a quarter of a second.

    Over loopback, a single one can take less time than the page faults of FSDP's own copies.
    """

    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, **_):
        end, late = time.perf_counter() + 0.25, torch.zeros(1)
        while not late:
            dist.all_gather(list(output_tensor.chunk(group.size())), input_tensor, group)
            late.fill_(time.perf_counter() > end)
            dist.all_reduce(late, group=group)  # so that all ranks stop in the same round


def on_a_slow_link():
    class Distant(Net):
        def forward(self, x):
            for layer in self.layers:
                if isinstance(layer, FSDPModule):
                    layer.set_custom_all_gather(SlowLink())
            return super().forward(x)

    return Distant(Table)


def with_dropout_and_statistics():
    class Noisy(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += self.training
            return nn.functional.dropout(super().forward(x), 0.5, self.training) + self.calls / 100

    return Net(Noisy)


def refusing_three_rows():
    class Picky(Net):
        def forward(self, x):
            if len(x) == 3:
                raise RuntimeError("three rows are too many")
            time.sleep(0.15)  # so that twice the batch is clearly faster
            return super().forward(x)

    return Picky()
