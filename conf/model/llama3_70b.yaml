# Llama 3 70B.
defaults: [llama3_8b, _self_]
name: llama3_70b
config: {hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80, num_attention_heads: 64}
