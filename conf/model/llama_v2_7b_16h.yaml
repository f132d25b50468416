# torchbench's Llama 2 7B. Despite the name it has 16 layers, and 32 heads.
defaults: [llama2_7b, _self_]
name: llama_v2_7b_16h
batch_size: 1
seq_len: 128
config: {num_hidden_layers: 16}
