# Longformer-base-4096, with sliding-window attention and no global tokens.
name: longformer
torchbench: hf_Longformer
architecture: LongformerForMaskedLM
kind: masked_lm
wrap: [LongformerLayer]
batch_size: 2
seq_len: 1024
config:
  vocab_size: 50265
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 4098
  type_vocab_size: 1
  layer_norm_eps: 1.0e-5
  attention_window: 512
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    max_position_embeddings: 514
    attention_window: 8
