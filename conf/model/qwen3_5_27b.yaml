# The language model of Qwen3.5 27B, a hybrid: three layers of linear attention (gated DeltaNet), then one of
# full attention. The published checkpoint also holds a vision tower and a layer for multi-token prediction.
name: qwen3_5_27b
architecture: Qwen3_5ForCausalLM
kind: causal_lm
wrap: [Qwen3_5DecoderLayer]
batch_size: 1
seq_len: 4096
config:
  vocab_size: 248320
  hidden_size: 5120
  intermediate_size: 17408
  num_hidden_layers: 64
  num_attention_heads: 24
  num_key_value_heads: 4
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 48
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  max_position_embeddings: 262144
  rope_parameters:
    rope_type: default
    rope_theta: 10000000.0
    partial_rotary_factor: 0.25
    mrope_interleaved: true
    mrope_section: [11, 11, 10]
tiny:
  batch_size: 2
  seq_len: 128 # two chunks of the linear attention, so that its state is carried over
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    full_attention_interval: 2
    num_attention_heads: 2
    num_key_value_heads: 1
    head_dim: 32
    linear_num_key_heads: 2
    linear_num_value_heads: 4
    linear_key_head_dim: 16
    linear_value_head_dim: 16
    rope_parameters: {mrope_section: [2, 1, 1]}
