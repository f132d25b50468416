# Llama 3 8B.
defaults: [llama, _self_]
name: llama3_8b
batch_size: 1
seq_len: 8192
config:
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-5
  rope_theta: 500000.0
