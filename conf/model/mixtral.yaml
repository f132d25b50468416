# Mixtral 8x7B: two of eight experts for each token.
name: mixtral
architecture: MixtralForCausalLM
kind: causal_lm
wrap: [MixtralDecoderLayer]
batch_size: 1
seq_len: 4096
config:
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  num_local_experts: 8
  num_experts_per_tok: 2
  max_position_embeddings: 32768
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    num_local_experts: 4
