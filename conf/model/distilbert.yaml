# DistilBERT-base, uncased.
name: distilbert
torchbench: hf_DistilBert
architecture: DistilBertForMaskedLM
kind: masked_lm
wrap: [TransformerBlock]
batch_size: 8
seq_len: 512
config: {vocab_size: 30522, dim: 768, hidden_dim: 3072, n_layers: 6, n_heads: 12, max_position_embeddings: 512}
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 512, dim: 64, hidden_dim: 128, n_layers: 2, n_heads: 4}
