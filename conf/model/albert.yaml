# ALBERT-base v2. Its one layer is called num_hidden_layers times, so it makes one unit.
name: albert
torchbench: hf_Albert
architecture: AlbertForMaskedLM
kind: masked_lm
wrap: [AlbertLayer]
batch_size: 8
seq_len: 512
config:
  vocab_size: 30000
  embedding_size: 128
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 512
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    embedding_size: 32
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 4
    num_hidden_groups: 2 # two layers, each called twice
    num_attention_heads: 4
