# torchbench's name, batch and length for reformer.
defaults: [reformer, _self_]
name: hf_Reformer
batch_size: 8
seq_len: 4096
