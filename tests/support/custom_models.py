"""Modules as users write them, sound and faulty, for model=custom."""

import itertools
import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.act(self.linear(x))

    def act(self, x):
        return x.tanh()


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.scale = nn.Parameter(torch.full((WIDTH,), 0.5))

    def hidden(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.scale

    def forward(self, x, **_):
        return self.hidden(x).float().square().mean()


def batch(batch_size, seq_len, generator):
    return {"x": torch.randn(batch_size, seq_len, WIDTH, generator=generator)}


def padded_batch(batch_size, seq_len, generator):
    mask = torch.ones(batch_size, seq_len, dtype=torch.long)
    mask[0, 3:] = 0
    return {**batch(batch_size, seq_len, generator), "attention_mask": mask}


def batch_without_tokens(batch_size, seq_len, generator):
    return {"x": torch.randn(batch_size, WIDTH, generator=generator)}


def plain(depth=2):
    return Net(depth=depth)


def with_activation(act):
    return Net(type("Layer", (Layer,), {"act": act}))


def functional_dropout():
    return with_activation(lambda self, x: F.dropout(x, 0.5, self.training))


def always_random():
    return with_activation(lambda self, x: x + torch.randn_like(x))


def unlike_itself_in_fp64():
    return with_activation(lambda self, x: x.tanh() * x.element_size())


def fp32_only():
    def act(self, x):
        assert x.element_size() == 4, "this kernel has no double precision"
        return x.tanh()

    return with_activation(act)


def on_a_threshold():
    """A ReLU whose input is within rounding of zero, where compiled code rounds the other way."""

    class Tipping(Layer):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.ones(()))

        def act(self, x):
            rounding = 1e-8 if torch.compiler.is_compiling() else -1e-8
            return x.tanh() + F.relu(self.gate - 1 + rounding)

    return Net(Tipping, depth=1)


def wrong_in_last_block():
    class Marked(Layer):
        last = False

        def act(self, x):
            return x.tanh() * (1.1 if self.last and torch.compiler.is_compiling() else 1.0)

    model = Net(Marked, depth=16)
    model.layers[-1].last = True
    return model


def only_integers():
    class Argmax(Net):
        def forward(self, x):
            return {"choice": self.hidden(x).argmax(-1)}

    return Argmax()


def no_tensors():
    class Mute(Net):
        def forward(self, x):
            return {"rows": len(self.hidden(x))}

    return Mute()


def with_graph_break():
    class Broken(Layer):
        def forward(self, x):
            hidden = self.linear(x)
            torch._dynamo.graph_break()
            return x + hidden.tanh()

    return Net(Broken, depth=1)


def never_compiled():
    class Opaque(Layer):
        @torch.compiler.disable
        def forward(self, x):
            return super().forward(x)

    model = Net()
    model.layers.append(Opaque())
    return model


class Guarded(Layer):
    """Dynamo compiles it anew for each label."""

    def forward(self, x, label):
        return super().forward(x) * len(label) / len(label)


def recompiling(every):
    """Hands its blocks a label that changes every so many calls."""

    class Counting(Net):
        calls = itertools.count()

        def forward(self, x):
            label = "x" * (1 + next(self.calls) // every)
            for layer in self.layers:
                x = layer(x, label)
            return (x * self.scale).square().mean()

    return Counting(Guarded, depth=1)


def past_the_recompile_limit():
    class Varied(Net):
        def forward(self, x):
            for length in range(1, 40):
                x = self.layers[0](x, "x" * length) / 2
            return (x * self.scale).square().mean()

    return Varied(Guarded, depth=1)


def returns_an_object():
    class Wrapped(Net):
        def forward(self, x):
            return SimpleNamespace(loss=super().forward(x))

    return Wrapped()


def with_unused_and_frozen():
    model = Net()
    model.unused = nn.Linear(3, 5)
    model.layers[0].linear.weight.requires_grad = False
    return model


def cloned_layers():
    """nn.TransformerEncoder deep-copies its layer, and batch norm has buffers."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2)

        def forward(self, x):
            return F.mse_loss(self.encoder(self.norm(x.mT).mT), x)

    return Encoder()


def without_blocks():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, 1)

        def forward(self, x):
            return self.linear(x).square().mean()

    return Flat()


def diverging():
    return with_activation(lambda self, x: x * float("nan"))


def broken_constructor():
    raise RuntimeError("no such kernel")


def steep():
    """Its gradients overflow fp16 at the first loss scale."""

    class Steep(Net):
        def forward(self, x):
            return 1000 * super().forward(x)

    return Steep()


def slow_on_rank_1():
    class Slow(Net):
        def forward(self, x):
            time.sleep(0.3 * torch.distributed.get_rank())
            return super().forward(x)

    return Slow()
