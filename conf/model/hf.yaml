# Any language model, image classifier or vision-language model of transformers: set model.hub to a hub id or
# a folder.
name: hf
wrap: auto
batch_size: 1
seq_len: 128
