# gpt-oss-20b: four of 32 experts for each token, attention sinks, and a sliding window in every other layer.
# Its experts are built at the run's precision, not in the MXFP4 of the published checkpoint.
name: gpt_oss_20b
architecture: GptOssForCausalLM
kind: causal_lm
wrap: [GptOssDecoderLayer]
batch_size: 1
seq_len: 4096
config:
  vocab_size: 201088
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  num_local_experts: 32
  num_experts_per_tok: 4
  sliding_window: 128
  max_position_embeddings: 131072
tensor_plan: # that of transformers leaves its attention whole
  model.layers.*.self_attn.q_proj: colwise
  model.layers.*.self_attn.k_proj: colwise
  model.layers.*.self_attn.v_proj: colwise
  model.layers.*.self_attn.sinks: colwise
  model.layers.*.self_attn.o_proj: rowwise
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 32
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 16
    num_local_experts: 4
    num_experts_per_tok: 2
    sliding_window: 8
