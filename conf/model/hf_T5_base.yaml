# torchbench's name, batch and length for t5_base.
defaults: [t5_base, _self_]
name: hf_T5_base
batch_size: 8
seq_len: 1024
