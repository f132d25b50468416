# DeepSeek-V3: latent attention, three dense layers, and then one shared and eight of 256 routed experts.
# The published checkpoint also holds a layer for multi-token prediction, which is not built here.
name: deepseek_v3
architecture: DeepseekV3ForCausalLM
kind: causal_lm
wrap: [DeepseekV3DecoderLayer]
batch_size: 1
seq_len: 4096
config:
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  num_hidden_layers: 61
  first_k_dense_replace: 3
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_shared_experts: 1
  n_routed_experts: 256
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  max_position_embeddings: 163840
  rope_parameters:
    rope_type: yarn
    rope_theta: 10000.0
    factor: 40.0
    original_max_position_embeddings: 4096
    beta_fast: 32.0
    beta_slow: 1.0
    mscale: 1.0
    mscale_all_dim: 1.0
tiny:
  batch_size: 2
  seq_len: 32
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    moe_intermediate_size: 32
    num_hidden_layers: 2
    first_k_dense_replace: 1
    num_attention_heads: 4
    num_key_value_heads: 4
    q_lora_rank: 32
    kv_lora_rank: 16
    qk_nope_head_dim: 16
    qk_rope_head_dim: 16
    v_head_dim: 16
    n_routed_experts: 8
    num_experts_per_tok: 2
    n_group: 2
    topk_group: 1
