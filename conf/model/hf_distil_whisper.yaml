# torchbench's variant: the encoder of Distil-Whisper medium.en as an audio classifier.
defaults: [hf_Whisper, _self_]
name: hf_distil_whisper
config: {d_model: 1024, encoder_layers: 24, encoder_attention_heads: 16, encoder_ffn_dim: 4096}
