"""Right models that are awkward to check: moving state, uneven labels and odd dtypes."""

import torch
import torch.nn.functional as F
from custom_models import WIDTH, Layer, Net
from ranks_pool import custom
from torch import nn

CLASSES = 11


def batch_norm():
    class Normed(Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(WIDTH)

        def act(self, x):
            return self.norm(x.flatten(0, 1) + 3).view_as(x).tanh()

    return Net(Normed)


def balanced_router(kept_as="buffer"):
    """Each pass moves the bias that the next one routes by."""

    class Routed(Layer):
        def __init__(self):
            super().__init__()
            if kept_as == "buffer":
                self.register_buffer("bias", torch.zeros(WIDTH))
            else:
                self.bias = (
                    nn.Parameter(torch.zeros(WIDTH), False) if kept_as == "frozen" else torch.zeros(WIDTH)
                )

        def act(self, x):
            shares = (x + self.bias).softmax(-1)
            if self.training:
                with torch.no_grad():
                    self.bias -= 10 * (shares.mean((0, 1)) - 1 / WIDTH)
            return WIDTH * shares

    return Net(Routed)


class Tagger(Net):
    def __init__(self, loss):
        super().__init__()
        self.head, self.loss = nn.Linear(WIDTH, CLASSES), loss

    def forward(self, x, labels):
        logits = self.head(self.hidden(x))
        if "shifted" in self.loss:
            logits, labels = logits[:, :-1], labels[:, 1:]
        logits, labels = logits.flatten(0, 1), labels.flatten()
        if "by hand" in self.loss:
            counted = labels >= 0
            return (
                -(logits.log_softmax(-1).gather(1, (labels * counted)[:, None])[:, 0] * counted).sum()
                / counted.sum()
            )
        return F.cross_entropy(logits, labels, reduction="sum" if self.loss == "sum" else "mean")


def tagger(loss="mean"):
    return Tagger(loss)


def uneven_labels(batch_size, seq_len, generator):
    """From no labels to all, and from the start of the row, so that a shift changes the counts."""
    labels = torch.randint(CLASSES, (batch_size, seq_len), generator=generator)
    labels[:, int(torch.randint(seq_len + 1, (), generator=generator)) :] = -100
    return {"x": torch.randn(batch_size, seq_len, WIDTH, generator=generator), "labels": labels}


def odd_dtype(dtype):
    class Odd(Layer):
        def __init__(self):
            super().__init__()
            own = getattr(torch, dtype)
            value = (
                torch.randint(1, 5, (WIDTH,), dtype=own) if "int" in dtype else torch.randn(WIDTH, dtype=own)
            )
            self.odd = nn.Parameter(value, requires_grad="int" not in dtype)

        def act(self, x):
            return torch.fft.ifft(torch.fft.fft(x) * self.odd).real if self.odd.is_complex() else x * self.odd

    return Net(Odd)


def trains_only():
    class NoEval(Net):
        def forward(self, x):
            hidden = self.hidden(x)
            assert self.training, "this kernel has no inference mode"
            return hidden.square().mean()

    return NoEval()


def stateful(build, *overrides, batch="custom_models.batch"):
    """The overrides for a module of this file."""
    return (*custom("plain"), f"model.build=stateful_models.{build}", f"model.batch={batch}", *overrides)


def odd(dtype, *overrides):
    return stateful("odd_dtype", f"model.config.dtype={dtype}", "compile=none", *overrides)
