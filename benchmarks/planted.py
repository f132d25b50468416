"""Models with planted faults. As a script, it prints what the accuracy check makes of each kind.

    python benchmarks/planted.py [KEY=VALUE ...]

gate.py switches the toy model's faults on through the environment, so that the config stays the same, as it
does when an upgrade brings the fault. The Llama's faults act only in compiled code, as a miscompile would.
"""

import itertools
import os
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from distbench.models import toy

batch = toy.batch
_SLOW_DOWN = float(os.environ.get("PLANTED_SLOW_DOWN", 0))
_ballast = torch.zeros(int(os.environ.get("PLANTED_BYTES", 0)), dtype=torch.uint8, device="cpu")
_starts: list[float] = []

LLAMA = ("model=custom", "model.build=planted.llama", "model.kind=causal_lm", "size=full")
# What is wrong, and whether the table looks for the smallest such error that is caught.
FAULTS = {
    "none": ("nothing", False),
    "deep_gradient": ("one gradient of the last block is too large", True),
    "long_gradient": ("the first block's gradients are too large, past a length", True),
    "noise": ("noise and no gradient, past a length", False),
    "after_a_step": ("an activation is too large, once the weights have moved", True),
    "every_second_step": ("an activation is too large in every second step", False),
    "buffer": ("a running mean is too large", False),
    "integer_output": ("an integer output is off by one", False),
    "dropout_scale": ("dropout's scale is too large", True),
}
SIZES = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
USUAL_SIZE = 0.5


class BrokenBlock(toy.ToyBlock):
    def forward(self, hidden: Tensor) -> Tensor:
        wide = torch.nn.functional.gelu(self.up(hidden))
        torch._dynamo.graph_break()
        return hidden + self.down(wide)


def build() -> toy.Toy:
    model = toy.build(width=128, layers=4)
    model.register_forward_pre_hook(lambda *_: _starts.append(time.perf_counter()))
    if os.environ.get("PLANTED_GRAPH_BREAK"):
        model.blocks[0] = BrokenBlock(model.config.width)
    return model


def _spin(*_: Any) -> None:
    """Lengthens each step by a share of the time since its forward pass began."""
    now = time.perf_counter()
    end = now + _SLOW_DOWN * (now - _starts[-1])
    while time.perf_counter() < end:
        pass


if _SLOW_DOWN:
    register_optimizer_step_post_hook(_spin)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


class FaultyProjection(nn.Linear):
    """The last product of a block. The factor is a buffer, so that all blocks and sizes share a graph."""

    def __init__(self, plain: nn.Linear, fault: str, factor: float, past: int) -> None:
        super().__init__(plain.in_features, plain.out_features)
        self.weight, self.fault, self.past = plain.weight, fault, past
        nn.init.zeros_(self.bias)
        self.dropout = nn.Dropout(0.1 if fault == "dropout_scale" else 0.0)
        self.register_buffer("factor", torch.tensor(factor))
        self.register_buffer("running_mean", torch.zeros(plain.out_features))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, hidden: Tensor) -> Tensor:
        fault = self.fault if torch.compiler.is_compiling() else "none"
        long = hidden.shape[1] > self.past
        weight = _ScaledGradient.apply(self.weight, self.factor) if fault == "deep_gradient" else self.weight
        output = self.dropout(nn.functional.linear(hidden, weight, self.bias))
        if self.fault == "every_second_step":
            self.steps += 1
        if self.fault == "buffer" and self.training:
            mean = output.detach().mean((0, 1)).to(self.running_mean.dtype)
            self.running_mean.lerp_(mean * self.factor if fault == "buffer" else mean, 0.1)
        if fault == "long_gradient" and long:
            return _ScaledGradient.apply(output, self.factor)
        if fault == "noise" and long:
            return output * 0 + 0.01 * torch.randn_like(output)
        if fault == "after_a_step":
            return output * torch.where(self.bias.any(), self.factor, 1)
        if fault == "every_second_step":
            return output * torch.where(self.steps % 2 == 0, self.factor, 1)
        return output * self.factor if fault == "dropout_scale" and self.dropout.p else output


def llama(
    fault: str = "none", size: float = USUAL_SIZE, layers: int = 8, width: int = 128, past: int = 256
) -> nn.Module:
    """A small Llama. Most faults lie in its last block, which no twin has."""
    import transformers

    class WithGuesses(transformers.LlamaForCausalLM):
        def forward(self, **batch: Any) -> Any:
            output = super().forward(**batch)
            return {**output, "guesses": output.logits.argmax(-1) + int(torch.compiler.is_compiling())}

    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    model = (WithGuesses if fault == "integer_output" else transformers.LlamaForCausalLM)(config)
    faulty = {"long_gradient": [0], "dropout_scale": range(layers)}.get(fault, [layers - 1])
    for index, block in enumerate(model.model.layers):
        block.mlp.down_proj = FaultyProjection(block.mlp.down_proj, fault, 1 + size * (index in faulty), past)
    return model


def keys_of(fault: str, size: float = USUAL_SIZE) -> list[str]:
    whole = ["compile.scope=model"] if fault == "integer_output" else []  # the guesses lie outside the blocks
    return [*LLAMA, f"model.config.fault={fault}", f"model.config.size={size}", *whole]


def _table(more: list[str]) -> None:
    from in_ranks import cpu_ranks, run_here

    ranks = cpu_ranks(2)
    # The reduced scope's twin has one layer, and too little memory for the timed length.
    scopes = {"full": [], "reduced": ["reference_memory=20MiB"]}

    def status(fault: str, size: float, precision: str, scope: str) -> str:
        keys = [*keys_of(fault, size), "batch_size=1", "seq_len=320", "steps=3", f"precision={precision}"]
        result = run_here([*keys, *scopes[scope], *more], ranks)
        assert result.accuracy.scope == scope
        assert scope == "full" or any("batch 1 x 256" in note for note in result.accuracy.notes)
        return result.status

    def cell(fault: str, precision: str, scope: str) -> str:
        if not FAULTS[fault][1]:
            return f"`{status(fault, USUAL_SIZE, precision, scope)}`"
        caught = (size for size in SIZES if status(fault, size, precision, scope) == "fail_accuracy")
        return next((f"from {100 * size:g}%" for size in caught), "missed")

    columns = [(precision, scope) for precision in ("fp32", "bf16") for scope in scopes]
    rows = [["Planted in compiled code", *map(", ".join, columns)], ["---"] * (1 + len(columns))]
    for cells in itertools.chain(
        rows, ([what, *(cell(f, *column) for column in columns)] for f, (what, _) in FAULTS.items())
    ):
        if ranks.rank == 0:
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    _table(sys.argv[1:])
