# Whisper-tiny with its decoder. Each row is 30 s of audio, and seq_len counts decoder tokens.
name: whisper
architecture: WhisperForConditionalGeneration
kind: speech_seq2seq
wrap: [WhisperEncoderLayer, WhisperDecoderLayer]
batch_size: 8
seq_len: 128
config:
  vocab_size: 51865
  num_mel_bins: 80
  d_model: 384
  encoder_layers: 4
  decoder_layers: 4
  encoder_attention_heads: 6
  decoder_attention_heads: 6
  encoder_ffn_dim: 1536
  decoder_ffn_dim: 1536
  max_source_positions: 1500
  max_target_positions: 448
tiny:
  batch_size: 2
  seq_len: 16
  config:
    vocab_size: 511
    d_model: 64
    encoder_layers: 2
    encoder_attention_heads: 4
    encoder_ffn_dim: 128
    max_source_positions: 32
    decoder_layers: 2
    decoder_attention_heads: 4
    decoder_ffn_dim: 128
    pad_token_id: 0
    bos_token_id: 2
    eos_token_id: 2
    decoder_start_token_id: 1
    begin_suppress_tokens: null
