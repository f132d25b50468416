# The language model of Gemma 3 27B: five layers with a sliding window, then one with full attention.
# The published checkpoint also holds a vision tower, which is not built here.
name: gemma3_27b
architecture: Gemma3ForCausalLM
kind: causal_lm
wrap: [Gemma3DecoderLayer]
batch_size: 1
seq_len: 4096
config:
  vocab_size: 262208
  hidden_size: 5376
  intermediate_size: 21504
  num_hidden_layers: 62
  num_attention_heads: 32
  num_key_value_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 168
  sliding_window: 1024
  max_position_embeddings: 131072
  rope_parameters:
    sliding_attention: {rope_type: default, rope_theta: 10000.0}
    full_attention: {rope_type: linear, rope_theta: 1000000.0, factor: 8.0}
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    sliding_window_pattern: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    query_pre_attn_scalar: 16
    sliding_window: 8
