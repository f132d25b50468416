# torchbench's name, batch and length for gpt2_large.
defaults: [gpt2_large, _self_]
name: hf_GPT2_large
batch_size: 4
seq_len: 512
