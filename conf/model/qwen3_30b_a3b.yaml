# Qwen3-30B-A3B: eight of 128 experts for each token.
name: qwen3_30b_a3b
architecture: Qwen3MoeForCausalLM
kind: causal_lm
wrap: [Qwen3MoeDecoderLayer]
batch_size: 1
seq_len: 4096
max_seq_len: 131072 # which its makers reach with YaRN
config:
  vocab_size: 151936
  hidden_size: 2048
  moe_intermediate_size: 768
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  max_position_embeddings: 40960
  rope_theta: 1000000.0
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    moe_intermediate_size: 32
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    num_experts: 8
    num_experts_per_tok: 2
