"""A GPT-2 in the style of nanoGPT: plain torch, a tied head, and no library around it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distbench.runtime.packed_attention import packed_attention

INIT_STD = 0.02


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    block_size: int
    n_layer: int
    n_head: int
    n_embd: int
    bias: bool
    dropout: float

    @property
    def max_position_embeddings(self) -> int:
        return self.block_size


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.heads = config.n_head
        self.dropout = config.dropout
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.out = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)

    def forward(self, hidden: Tensor, mask: Tensor | None, cache: Any, cu_seqlens: Tensor | None) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        dropout = self.dropout if self.training else 0.0
        if cu_seqlens is not None:
            return self.out(packed_attention(query, key, value, cu_seqlens, dropout=dropout).flatten(2))
        causal = True if mask is None and query.shape[2] > 1 else False  # noqa: SIM210 (never a SymBool)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.attention = Attention(config, layer_idx)
        self.mlp_norm = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.up = nn.Linear(config.n_embd, 4 * config.n_embd, bias=config.bias)
        self.down = nn.Linear(4 * config.n_embd, config.n_embd, bias=config.bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, hidden: Tensor, mask: Tensor | None = None, cache: Any = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), mask, cache, cu_seqlens))
        return hidden + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(hidden)))))


class GPT(nn.Module):
    takes_cache = True

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        if config.n_embd % config.n_head:
            raise ValueError(f"n_embd={config.n_embd} is not a multiple of n_head={config.n_head}")
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.positions = nn.Embedding(config.block_size, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.norm = nn.LayerNorm(config.n_embd, bias=config.bias)
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        self._initialise()

    def get_input_embeddings(self) -> nn.Module:
        return self.tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def _initialise(self) -> None:
        # Layers that write to the residual stream start smaller, so that its variance holds with depth.
        residual_std = INIT_STD / math.sqrt(2 * self.config.n_layer)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.dim() == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=residual_std if residual else INIT_STD)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        cu_seqlens: Tensor | None = None,
    ) -> dict[str, Any]:
        """As in transformers, `labels` line up with `input_ids`. The others serve generation and packing."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.dropout(self.tokens(input_ids) + self.positions(position_ids))
        for block in self.blocks:
            hidden = block(hidden, attention_mask, cache, cu_seqlens)
        if cache is not None:
            return {"logits": self.head(self.norm(hidden[:, -1:])), "cache": cache}
        logits = self.head(self.norm(hidden))
        if labels is None:
            return {"logits": logits}
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        return {"loss": F.cross_entropy(logits.float().flatten(0, 1), targets.flatten()), "logits": logits}


def build(**config: Any) -> GPT:
    return GPT(GPTConfig(**config))
