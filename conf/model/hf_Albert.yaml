# torchbench's name, batch and length for albert.
defaults: [albert, _self_]
name: hf_Albert
batch_size: 8
seq_len: 512
