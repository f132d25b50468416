# GPT-2 124M.
name: gpt2
torchbench: hf_GPT2
architecture: GPT2LMHeadModel
kind: causal_lm
wrap: [GPT2Block]
batch_size: 4
seq_len: 512
config: {vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12}
tensor_plan:
  transformer.h.*.attn.c_attn: qkv_colwise
  transformer.h.*.attn.split_size: divided
  transformer.h.*.attn.c_proj: rowwise
  transformer.h.*.mlp.c_fc: colwise
  transformer.h.*.mlp.c_proj: rowwise
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 511, n_embd: 64, n_layer: 2, n_head: 4, bos_token_id: 510, eos_token_id: 510}
