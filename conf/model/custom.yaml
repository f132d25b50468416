# Your own module: set model.build and model.batch to dotted paths. See docs/models.md.
name: custom
wrap: auto
batch_size: 2
seq_len: 128
