# BERT-base, uncased, with its masked-LM head.
name: bert
torchbench: hf_Bert
architecture: BertForMaskedLM
kind: masked_lm
wrap: [BertLayer]
batch_size: 4
seq_len: 512
config:
  vocab_size: 30522
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 512
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 512, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 4}
