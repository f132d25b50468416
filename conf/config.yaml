# Every key is described in docs/configuration.md.
defaults:
  - model: llama
  - parallel: fsdp
  - compile: inductor
  - _self_

size: full
task: train
device: auto
precision: auto
recipe: stock

batch_size: null # per rank and micro-step; null takes the model's own, and auto plans one
seq_len: null # null takes the model's own
grad_accum: 1
checkpointing: none
checkpoint_share: 1.0 # of the blocks, from the first
optimizer: adamw
learning_rate: 1.0e-4
max_grad_norm: null # null clips nothing
data: synthetic
packing: auto # a stream for plain text, and one padded example a row for chats
attention: auto
routing: learned # balanced deals the tokens to the experts in turn

lora: # through peft
  rank: null # null trains the model's own weights
  alpha: null # null takes twice the rank
  targets: [] # patterns; none takes the linear layers of the blocks
  dropout: 0.0

generate: # with task=generate
  max_new_tokens: 32
  num_beams: 1
  num_return_sequences: 1
  do_sample: null # null samples if temperature, top_k or top_p is set
  temperature: null
  top_k: null
  top_p: null
  repetition_penalty: null
  eos_token_id: null # null takes the model's own

tuned: # with recipe=tuned; null switches a lever on wherever it can act
  chunked_loss: null
  compiled_loss: null
  fused_optimizer: null
  end_units: null
  keep_last_block: null
  keep_memory: null
  shared_memory: null
  labelled_only: null
  padded_head: null
  recompute_pointwise: null
  optimizer_in_backward: null
  keep_gathered: null
  direct_collectives: null
  others: true # false leaves off the levers that are null

steps: null # timed steps for each arm; null takes 6, or on a GPU as many as fill 2 s
warmup: 1
seed: 0
timeout: 600 # seconds without progress
profile: false
diagnose: true # traces a few steps after the timed ones, to say why they are slow

accuracy: true
reference_memory: null # what the check may use on each rank, such as 20GiB; null takes what is free

output_dir: null # null makes a new folder under outputs/

wandb:
  mode: auto
  project: null # null takes WANDB_PROJECT, else "distbench"
  entity: null
  group: null
  name: null
  tags: []
