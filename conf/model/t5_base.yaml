# T5-base.
defaults: [t5, _self_]
name: t5_base
torchbench: hf_T5_base
batch_size: 4
seq_len: 512
config: {d_model: 768, d_ff: 3072, num_layers: 12, num_heads: 12}
