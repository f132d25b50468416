# T5-small.
name: t5
torchbench: hf_T5
architecture: T5ForConditionalGeneration
kind: seq2seq_lm
wrap: [T5Block]
batch_size: 1
seq_len: 128
config:
  vocab_size: 32128
  d_model: 512
  d_kv: 64
  d_ff: 2048
  num_layers: 6
  num_heads: 8
  decoder_start_token_id: 0
tensor_plan: # for the encoder and the decoder, and both kinds of attention
  "*.block.*.layer.*.*.q": colwise
  "*.block.*.layer.*.*.k": colwise
  "*.block.*.layer.*.*.v": colwise
  "*.block.*.layer.*.*.o": rowwise
  "*.block.*.layer.*.*.n_heads": divided
  "*.block.*.layer.*.*.relative_attention_bias": colwise
  "*.block.*.layer.*.*.wi*": colwise
  "*.block.*.layer.*.*.wo": rowwise
tiny:
  batch_size: 2
  seq_len: 32
  config: {vocab_size: 512, d_model: 64, d_kv: 16, d_ff: 128, num_layers: 2, num_heads: 4}
