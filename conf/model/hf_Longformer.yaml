# torchbench's name, batch and length for longformer.
defaults: [longformer, _self_]
name: hf_Longformer
batch_size: 2
seq_len: 1024
