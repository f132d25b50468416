# torchbench's name, batch and length for gpt2.
defaults: [gpt2, _self_]
name: hf_GPT2
batch_size: 4
seq_len: 512
