"""A Llama trained without distbench: peer.py LOOP LLAMA_CONFIG_JSON BATCH_SIZE SEQ_LEN."""

import json
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from serve import serve, timed
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

Loop = tuple[nn.Module, torch.optim.Optimizer, Callable[[torch.Tensor], None]]


def sharded(model: LlamaForCausalLM, compiled: bool) -> Loop:
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    for layer in model.model.layers:
        if compiled:
            layer.compile()
        fully_shard(layer)
    fully_shard(model)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4), torch.Tensor.backward


def accelerated(model: LlamaForCausalLM) -> Loop:
    """Compiled whole. On CPU ranks, accelerate runs DDP even if it is asked for FSDP."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, dynamo_backend="inductor")
    return *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4)), accelerator.backward


def make_step(loop: str, settings: dict, rows: int, length: int) -> Callable[[], tuple[float, float]]:
    """The step returns its times on this rank."""
    torch.manual_seed(0)
    config = LlamaConfig(**settings, use_cache=False)
    plain = LlamaForCausalLM(config)
    model, optimizer, backward = (
        accelerated(plain) if loop == "accelerate" else sharded(plain, compiled=loop == "compiled")
    )
    torch.manual_seed(1 + dist.get_rank())

    def run() -> tuple[float, float]:
        tokens = torch.randint(config.vocab_size, (rows, length))

        def step() -> None:
            backward(model(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()

        return timed(step)

    return run


if __name__ == "__main__":
    name, *numbers = sys.argv[1:]
    serve({"step": make_step(name, *map(json.loads, numbers)), "world_size": dist.get_world_size})
