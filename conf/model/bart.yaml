# BART-base.
name: bart
torchbench: hf_Bart
architecture: BartForConditionalGeneration
kind: seq2seq_lm
wrap: [BartEncoderLayer, BartDecoderLayer]
batch_size: 4
seq_len: 512
config:
  vocab_size: 50265
  d_model: 768
  encoder_layers: 6
  decoder_layers: 6
  encoder_attention_heads: 12
  decoder_attention_heads: 12
  encoder_ffn_dim: 3072
  decoder_ffn_dim: 3072
  max_position_embeddings: 1024
  attention_dropout: 0.1
  activation_dropout: 0.1
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 511
    d_model: 64
    encoder_layers: 2
    decoder_layers: 2
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    encoder_ffn_dim: 128
    decoder_ffn_dim: 128
