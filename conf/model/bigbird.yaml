# BigBird-base with block-sparse attention.
name: bigbird
torchbench: hf_BigBird
architecture: BigBirdForMaskedLM
kind: masked_lm
wrap: [BigBirdLayer]
batch_size: 2
seq_len: 1024
min_seq_len: 705 # up to (5 + 2 x num_random_blocks) x block_size, it turns to full attention without a word
# NumPy loops that pick the random blocks. Dynamo would compile each iteration anew, up to its limit.
eager_methods:
  - BigBirdBlockSparseAttention._bigbird_block_rand_mask
  - BigBirdBlockSparseAttention._bigbird_block_rand_mask_with_head
eager_random: true # dynamo would send np.random.seed to its own generator, and other blocks would be picked
config:
  vocab_size: 50358
  hidden_size: 768
  intermediate_size: 3072
  num_hidden_layers: 12
  num_attention_heads: 12
  max_position_embeddings: 4096
  attention_type: block_sparse
  block_size: 64
  num_random_blocks: 3
tiny:
  batch_size: 2
  seq_len: 64
  min_seq_len: 29
  config:
    vocab_size: 512
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    max_position_embeddings: 512
    block_size: 4
    num_random_blocks: 1
