# The models that PyTorch's benchmarks/dynamo knew, under its names.
grids:
  - model: glob([hf_*,llama_v2_7b_16h,nanogpt,stable_diffusion_unet])
