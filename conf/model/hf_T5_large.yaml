# torchbench's name, batch and length for t5_large.
defaults: [t5_large, _self_]
name: hf_T5_large
batch_size: 2
seq_len: 512
