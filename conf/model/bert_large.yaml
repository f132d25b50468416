# BERT-large, uncased. torchbench's hf_Bert_large is another model: its FFN is narrower.
defaults: [bert, _self_]
name: bert_large
torchbench: null
config: {hidden_size: 1024, intermediate_size: 4096, num_hidden_layers: 24, num_attention_heads: 16}
