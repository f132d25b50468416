# Distil-Whisper medium.en: the encoder of Whisper-medium and two decoder layers.
defaults: [whisper, _self_]
name: distil_whisper
config:
  vocab_size: 51864
  d_model: 1024
  encoder_layers: 24
  decoder_layers: 2
  encoder_attention_heads: 16
  decoder_attention_heads: 16
  encoder_ffn_dim: 4096
  decoder_ffn_dim: 4096
