# torchbench's variant: BERT-large with the FFN of BERT-base.
defaults: [bert_large, _self_]
name: hf_Bert_large
batch_size: 4
seq_len: 512
wrap: [BertLayer, BertLMPredictionHead]
config: {intermediate_size: 3072}
