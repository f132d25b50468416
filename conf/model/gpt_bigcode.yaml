# SantaCoder 1.1B, with multi-query attention.
name: gpt_bigcode
architecture: GPTBigCodeForCausalLM
kind: causal_lm
wrap: [GPTBigCodeBlock]
batch_size: 2
seq_len: 1024
config:
  vocab_size: 49280
  n_positions: 2048
  n_embd: 2048
  n_layer: 24
  n_head: 16
  multi_query: true
  bos_token_id: 49152
  eos_token_id: 49152
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 511, n_embd: 64, n_layer: 2, n_head: 4, bos_token_id: 510, eos_token_id: 510}
