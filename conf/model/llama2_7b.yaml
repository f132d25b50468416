# Llama 2 7B.
defaults: [llama, _self_]
name: llama2_7b
batch_size: 1
seq_len: 4096
config:
  hidden_size: 4096
  intermediate_size: 11008
  num_hidden_layers: 32
  num_attention_heads: 32
  max_position_embeddings: 4096
  rms_norm_eps: 1.0e-5
