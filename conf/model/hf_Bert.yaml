# torchbench's name, batch, length and wrap classes for bert.
defaults: [bert, _self_]
name: hf_Bert
batch_size: 4
seq_len: 512
wrap: [BertLayer, BertLMPredictionHead]
