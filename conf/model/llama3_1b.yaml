# Llama 3.2 1B, whose head is tied to its embedding.
defaults: [llama3_8b, _self_]
name: llama3_1b
config:
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  max_position_embeddings: 131072
  tie_word_embeddings: true
  rope_parameters:
    rope_type: llama3
    rope_theta: 500000.0
    factor: 32.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
