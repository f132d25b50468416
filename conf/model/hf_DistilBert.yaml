# torchbench's name, batch and length for distilbert.
defaults: [distilbert, _self_]
name: hf_DistilBert
batch_size: 8
seq_len: 512
