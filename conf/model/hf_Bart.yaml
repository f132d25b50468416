# torchbench's name, batch and length for bart.
defaults: [bart, _self_]
name: hf_Bart
batch_size: 4
seq_len: 512
