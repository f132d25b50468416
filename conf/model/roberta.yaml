# RoBERTa-base. torchbench's hf_Roberta_base is the multilingual XLM-RoBERTa.
name: roberta
architecture: RobertaForMaskedLM
kind: masked_lm
wrap: [RobertaLayer]
batch_size: 4
seq_len: 512
config:
  vocab_size: 50265
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 514
  type_vocab_size: 1
  layer_norm_eps: 1.0e-5
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 512, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4}
