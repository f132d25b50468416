# CLIP ViT-B/32. The contrastive loss spans each rank's own batch.
name: clip
architecture: CLIPModel
kind: image_text
wrap: [CLIPEncoderLayer]
batch_size: 32
seq_len: 77
config:
  projection_dim: 512
  text_config:
    vocab_size: 49408
    hidden_size: 512
    intermediate_size: 2048
    num_hidden_layers: 12
    num_attention_heads: 8
    max_position_embeddings: 77
  vision_config:
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 12
    num_attention_heads: 12
    image_size: 224
    patch_size: 32
tiny:
  batch_size: 4
  seq_len: 16
  config:
    projection_dim: 32
    text_config:
      vocab_size: 512
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      bos_token_id: 0
      eos_token_id: 3
    vision_config:
      hidden_size: 64
      intermediate_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      image_size: 32
      patch_size: 8
