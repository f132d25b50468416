# torchbench's variant: XLM-RoBERTa-base.
defaults: [roberta, _self_]
name: hf_Roberta_base
batch_size: 4
seq_len: 512
architecture: XLMRobertaForMaskedLM
wrap: [XLMRobertaLayer]
config: {vocab_size: 250002}
