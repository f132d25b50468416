# Qwen3 8B, which normalises the queries and keys of each head.
name: qwen3_8b
architecture: Qwen3ForCausalLM
kind: causal_lm
wrap: [Qwen3DecoderLayer]
batch_size: 1
seq_len: 4096
max_seq_len: 131072 # which its makers reach with YaRN
config:
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  max_position_embeddings: 40960
  rope_theta: 1000000.0
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
