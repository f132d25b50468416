# torchbench's name, batch and length for bigbird.
defaults: [bigbird, _self_]
name: hf_BigBird
batch_size: 2
seq_len: 1024
