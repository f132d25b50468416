# A residual MLP that needs no transformers, so it starts quickest.
name: toy
build: distbench.models.toy.build
batch: distbench.models.toy.batch
wrap: [ToyBlock]
batch_size: 8
seq_len: 64
config: {width: 256, layers: 4}
tiny:
  batch_size: 2
  seq_len: 16
  config: {width: 32, layers: 2}
