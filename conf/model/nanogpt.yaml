# GPT-2 124M in the style of nanoGPT, with the vocabulary padded to a multiple of 64.
name: nanogpt
build: distbench.models.nanogpt.build
kind: causal_lm
wrap: [Block]
batch_size: 1
seq_len: 64
config:
  vocab_size: 50304
  block_size: 1024
  n_layer: 12
  n_head: 12
  n_embd: 768
  bias: true
  dropout: 0.0
tensor_plan:
  blocks.*.attention.qkv: qkv_colwise
  blocks.*.attention.heads: divided
  blocks.*.attention.out: rowwise
  blocks.*.up: colwise
  blocks.*.down: rowwise
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 512, n_layer: 2, n_head: 4, n_embd: 64}
