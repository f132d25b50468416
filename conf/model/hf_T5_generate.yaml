# torchbench's generation case: T5-small, greedy, 256 new tokens.
defaults: [t5, _self_]
name: hf_T5_generate
torchbench: null
batch_size: 1
seq_len: 2048
run:
  task: generate
  generate: {max_new_tokens: 256}
tiny:
  run:
    generate: {max_new_tokens: 8}
