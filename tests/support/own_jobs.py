"""What a user has before distbench: a stock model, padded batches and a plain loop."""

import torch
import transformers
from hub_models import TEXT_MODEL

MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen3", {"tie_word_embeddings": True, "vocab_size": 251}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "output_router_logits": True}),
    "three_experts": ("mixtral", {"num_local_experts": 3}),
}


def stock_model(name="llama", seed=0):
    torch.manual_seed(seed)
    model_type, settings = MODELS[name]
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **TEXT_MODEL | settings)
    )


def batch_of(step, dp_rank, length=16, padding=4):
    """Two rows, of which the second is padded. All have as many labels, so means of means are exact."""
    generator = torch.Generator().manual_seed(1000 * (step % 3) + dp_rank)
    tokens = torch.randint(1, 250, (2, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[1, length - padding :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def train_step(model, optimizer, batch):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
