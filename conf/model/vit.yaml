# ViT-B/16 with ImageNet's 1,000 classes. A row is one image, which model.config.image_size sizes.
name: vit
architecture: ViTForImageClassification
kind: image_classification
wrap: [ViTLayer]
batch_size: 32
seq_len: 1
config:
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  image_size: 224
  patch_size: 16
  num_labels: 1000
tiny:
  batch_size: 4
  config:
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    image_size: 32
    patch_size: 8
    num_labels: 10
