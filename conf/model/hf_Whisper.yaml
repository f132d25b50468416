# torchbench's variant: Whisper-tiny's encoder as an audio classifier. seq_len counts audio frames.
name: hf_Whisper
architecture: WhisperForAudioClassification
kind: audio_classification
wrap: [WhisperEncoderLayer]
batch_size: 8
seq_len: 3000
fixed_length: true
config:
  num_mel_bins: 80
  d_model: 384
  encoder_layers: 4
  encoder_attention_heads: 6
  encoder_ffn_dim: 1536
  max_source_positions: 1500
tiny:
  batch_size: 2
  seq_len: 64
  config:
    d_model: 64
    encoder_layers: 2
    encoder_attention_heads: 4
    encoder_ffn_dim: 128
    max_source_positions: 32
