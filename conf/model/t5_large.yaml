# T5-large.
defaults: [t5, _self_]
name: t5_large
torchbench: hf_T5_large
batch_size: 4
seq_len: 512
config: {d_model: 1024, d_ff: 4096, num_layers: 24, num_heads: 16}
