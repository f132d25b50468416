# torchbench's name, batch and length for t5.
defaults: [t5, _self_]
name: hf_T5
batch_size: 8
seq_len: 1024
