# The UNet of Stable Diffusion 2. seq_len is the side of the square latent. Needs diffusers.
name: stable_diffusion_unet
build: distbench.models.unet.build
kind: diffusion
wrap: [Transformer2DModel]
batch_size: 1
seq_len: 128
config:
  in_channels: 4
  out_channels: 4
  down_block_types: [CrossAttnDownBlock2D, CrossAttnDownBlock2D, CrossAttnDownBlock2D, DownBlock2D]
  up_block_types: [UpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D]
  block_out_channels: [320, 640, 1280, 1280]
  layers_per_block: 2
  attention_head_dim: [5, 10, 20, 20]
  cross_attention_dim: 1024
  use_linear_projection: true
tiny:
  batch_size: 2
  seq_len: 8
  config:
    down_block_types: [CrossAttnDownBlock2D, DownBlock2D]
    up_block_types: [UpBlock2D, CrossAttnUpBlock2D]
    block_out_channels: [32, 32]
    layers_per_block: 1
    attention_head_dim: [2, 2]
    cross_attention_dim: 32
    norm_num_groups: 8
