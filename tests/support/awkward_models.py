"""Modules for model=custom that FSDP, DDP or dynamo stumble over."""

import torch
from custom_models import WIDTH, Layer, Net
from torch import nn

from distbench.models.weights import mix_seed


def awkward(build, batch="batch", **config):
    """The overrides for one of them."""
    paths = (f"model.build=awkward_models.{build}", f"model.batch=awkward_models.{batch}")
    settings = (f"model.config.{key}={value}" for key, value in config.items())
    return ("model=custom", "size=full", "seq_len=8", *paths, *settings)


def batch(batch_size, seq_len, generator):
    """With the step and the rank that it is for."""
    places = ((step, rank) for step in range(64) for rank in range(2))
    step, rank = next(place for place in places if mix_seed(0, *place) == generator.initial_seed())
    return {"x": torch.randn(batch_size, seq_len, WIDTH, generator=generator), "step": step, "rank": rank}


def ragged_batch(batch_size, seq_len, generator):
    made = batch(batch_size, seq_len, generator)
    return {"x": torch.randn(batch_size, seq_len + made["step"], WIDTH, generator=generator)}


def late_ragged_batch(batch_size, seq_len, generator):
    longer = batch(batch_size, seq_len, generator)["step"] >= 7
    return {"x": torch.randn(batch_size, seq_len + longer, WIDTH, generator=generator)}


def plain():
    return Net()


class Expert(nn.Sequential):
    def __init__(self, inner):
        super().__init__(nn.Linear(WIDTH, inner), nn.Tanh(), nn.Linear(inner, WIDTH))


class Mixture(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.left, self.right = Expert(WIDTH), Expert(second)

    def forward(self, x, left, right):
        x = x + self.left(x) if left else x
        return x + self.right(x) if right else x


def experts(second=WIDTH, start=0, lopsided=False):
    """From step `start` on, rank 1 uses only the right expert, and rank 0 the left or, if lopsided, both."""

    class Routed(Net):
        def forward(self, x, step, rank):
            for layer in self.layers:
                x = layer(x, step < start or rank == 0, step < start or rank == 1 or lopsided)
            return (x * self.scale).square().mean()

    return Routed(lambda: Mixture(second))


def writes_to_views(needs_weights=True):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)

        def forward(self, x):
            rows = x.flatten(0, 1)
            return {"state": (rows @ self.weight if needs_weights else rows + self.weight[0]).view(x.shape)}

    class Writing(Net):
        def forward(self, x, **_):
            x = x * self.scale
            for layer in self.layers:
                x = layer(x)["state"].add_(x)
            return x.square().mean()

    return Writing(Viewing)


def loses_gradients_to_a_view():
    """Its block runs twice, and its second output is overwritten."""

    class Shifting(Layer):
        def forward(self, x):
            return (x.flatten(0, 1) + self.linear.bias).view(x.shape)

    class Twice(Net):
        def forward(self, x, **_):
            first = self.layers[0](x).mul_(2)
            return self.layers[0](first * self.scale).mul_(3).square().mean()

    return Twice(Shifting, depth=1)


def prints():
    class Printing(Layer):
        def act(self, x):
            print(end="")
            return x.tanh()

    return Net(Printing)


def llama_with_an_early_exit():
    """Rank 1 leaves out the last layer."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    model.config.num_hidden_layers -= torch.distributed.get_rank()
    return model
