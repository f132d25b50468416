# A Llama small enough for a laptop, with the dimensions of torchbench's `llama`.
name: llama
architecture: LlamaForCausalLM
kind: causal_lm
wrap: [LlamaDecoderLayer]
batch_size: 1
seq_len: 64
config:
  vocab_size: 32000
  hidden_size: 512
  intermediate_size: 1536
  num_hidden_layers: 8
  num_attention_heads: 8
  max_position_embeddings: 2048
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 176
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
