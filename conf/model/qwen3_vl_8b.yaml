# Qwen3-VL 8B. Each row starts with one image, and seq_len includes the 196 positions that it fills.
name: qwen3_vl_8b
architecture: Qwen3VLForConditionalGeneration
kind: image_text_to_text
wrap: [Qwen3VLVisionBlock, Qwen3VLTextDecoderLayer]
batch_size: 1
seq_len: 2048
config:
  text_config:
    vocab_size: 151936
    hidden_size: 4096
    intermediate_size: 12288
    num_hidden_layers: 36
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 262144
    rope_parameters:
      rope_type: default
      rope_theta: 5000000.0
      mrope_interleaved: true
      mrope_section: [24, 20, 20]
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    num_heads: 16
    out_hidden_size: 4096
    deepstack_visual_indexes: [8, 16, 24]
    patch_size: 16
    image_size: 448 # of the batches; the model takes any multiple of 32
tiny:
  batch_size: 2
  seq_len: 32
  config:
    image_token_id: 511
    video_token_id: 510
    vision_start_token_id: 509
    vision_end_token_id: 508
    text_config:
      vocab_size: 512
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 16
      rope_parameters: {mrope_section: [4, 2, 2]}
    vision_config:
      depth: 2
      hidden_size: 64
      intermediate_size: 128
      num_heads: 4
      out_hidden_size: 64
      deepstack_visual_indexes: [0]
      num_position_embeddings: 16
      patch_size: 8
      image_size: 32
