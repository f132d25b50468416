# Reformer with alternating local and LSH attention.
name: reformer
torchbench: hf_Reformer
architecture: ReformerForMaskedLM
kind: masked_lm
# Not ReformerLayer: the reversible backward pass calls these two without it.
wrap: [ReformerAttention, ChunkReformerFeedForward]
batch_size: 8
seq_len: 4096
fixed_length: true # the product of axial_pos_shape
eager_random: true # inductor's own generator would hash with other rotations
config:
  vocab_size: 320
  hidden_size: 256
  feed_forward_size: 512
  attention_head_size: 64
  num_attention_heads: 12
  attn_layers: [local, lsh, local, lsh, local, lsh]
  axial_pos_shape: [64, 64]
  axial_pos_embds_dim: [64, 192]
  num_buckets: 128
  hash_seed: 0 # or each call hashes with other rotations
tiny:
  batch_size: 2
  seq_len: 32
  config:
    hidden_size: 64
    feed_forward_size: 128
    attention_head_size: 16
    num_attention_heads: 2
    attn_layers: [local, lsh]
    axial_pos_shape: [4, 8]
    axial_pos_embds_dim: [16, 48]
    num_buckets: 4
    local_attn_chunk_length: 8
    lsh_attn_chunk_length: 8
