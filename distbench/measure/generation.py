"""Generation as the accuracy check and the reader see it: logits step by step, tokens and text."""

import torch
from torch import Tensor, nn

from distbench.data.batches import Batch
from distbench.errors import BadInput
from distbench.models.hub import load_tokenizer
from distbench.workload.prepare import Workload
from distbench.workload.tasks.generate import Generation

_PROMPT_TOKENS_SHOWN = 16


def logits_by_step(
    model: nn.Module, workload: Workload, batch: Batch, plain: bool, leader: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The logits of each pass.

    The search is handed the leader's logits in place of the model's own. It then makes the leader's
    every choice, be it greedy, sampled or among beams, so all models are compared on the same prefixes.
    An empty leader is filled with this model's logits.
    """
    leads = not leader
    found = leader if leads else {}

    def follow(logits: Tensor) -> Tensor:
        name = f"logits of token {len(found) + 1}"
        if not leads and name not in leader:  # this rank has ended, and only keeps others company
            return logits
        found[name] = logits.to("cpu", copy=True)  # those of all tokens may not fit on the device
        return leader[name].to(logits.device, torch.float32, copy=True)

    Generation(model, workload, plain).generate(batch, follow)
    return found


def free_run(model: nn.Module, workload: Workload, batch: Batch, plain: bool) -> list[list[int]]:
    """The real tokens of each returned sequence, with the model making its own choices."""
    task = Generation(model, workload, plain)
    generated = task.generate(batch)
    return [
        row[:length]
        for row, length in zip(generated.tokens.tolist(), task.lengths(generated).tolist(), strict=True)
    ]


def text_sample(model: nn.Module, workload: Workload, rank: int) -> dict[str, str] | None:
    """The end of the first prompt, and what followed it."""
    generated = Generation(model, workload).generate(workload.step_batches(0, rank)[0])
    try:
        tokenizer = load_tokenizer(workload.config.model)
    except BadInput:  # weights without a tokenizer are no reason to fail
        return None
    prompt = generated.prompts.get("input_ids")
    return {
        "prompt": "(audio)" if prompt is None else tokenizer.decode(prompt[0, -_PROMPT_TOKENS_SHOWN:]),
        "text": tokenizer.decode(generated.tokens[0], skip_special_tokens=True),
    }
