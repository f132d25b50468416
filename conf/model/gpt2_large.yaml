# GPT-2 774M.
defaults: [gpt2, _self_]
name: gpt2_large
torchbench: hf_GPT2_large
config: {n_embd: 1280, n_layer: 36, n_head: 20}
