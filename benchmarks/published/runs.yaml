# Published training runs, each with the keys of the nearest distbench run. docs/plan-speed.md gives the method.
#
# A run is [tier, model, GPU, tokens/s a GPU, keys], and then how it is unlike those keys, if that is too much to fit on.
# Tier A is PyTorch's own stack with full settings, and B another stack or a caveat. The tiers are model-labelled.
# A stack with hand-fused kernels stands beside the compiled arm. Where a source is silent, a setting comes from its
# repository's config files, and a model's dimensions from its public config.
gpus:
  A100: hardware=a100
  H100: hardware=h100
  # 96 GB of HBM2e. The source gives the bandwidth, and puts the peak between 835 and 989, so this takes the middle.
  H100 500 W: hardware=h100 hardware.memory=96GiB hardware.memory_gb_per_s=2400 hardware.half_tflops=912 hardware.fp8_tflops=1825
  B200: hardware=b200
  MI300X: hardware=mi300x
models:
  Llama 3 8B: model=llama3_8b
  Llama 3 70B: model=llama3_70b
  Qwen2.5 32B: model=llama3_8b model.config.hidden_size=5120 model.config.num_hidden_layers=64 model.config.num_attention_heads=40 model.config.num_key_value_heads=8 model.config.intermediate_size=27648 model.config.vocab_size=152064 model.config.tie_word_embeddings=false
  Qwen3 30B-A3B: model=qwen3_30b_a3b routing=balanced
  GPT-OSS 20B: model=gpt_oss_20b routing=balanced
  Llama 3.2 3B: model=llama3_8b model.config.hidden_size=3072 model.config.num_hidden_layers=28 model.config.num_attention_heads=24 model.config.num_key_value_heads=8 model.config.intermediate_size=8192 model.config.vocab_size=128256 model.config.tie_word_embeddings=true
  MPT 70B: model=nanogpt model.config.n_embd=8192 model.config.n_layer=80 model.config.n_head=64 model.config.vocab_size=50368
  MPT 7B: model=nanogpt model.config.n_embd=4096 model.config.n_layer=32 model.config.n_head=32 model.config.vocab_size=50368
  MPT 1B: model=nanogpt model.config.n_embd=2048 model.config.n_layer=24 model.config.n_head=16 model.config.vocab_size=50368
  MPT 13B: model=nanogpt model.config.n_embd=5120 model.config.n_layer=40 model.config.n_head=40 model.config.vocab_size=50368
  MPT 760M: model=nanogpt model.config.n_embd=1536 model.config.n_layer=24 model.config.n_head=12 model.config.vocab_size=50368
  MPT 3B: model=nanogpt model.config.n_embd=2560 model.config.n_layer=32 model.config.n_head=20 model.config.vocab_size=50368
  MPT 30B: model=nanogpt model.config.n_embd=7168 model.config.n_layer=48 model.config.n_head=56 model.config.vocab_size=50368
  MPT 125M: model=nanogpt model.config.n_embd=768 model.config.n_layer=12 model.config.n_head=12 model.config.vocab_size=50368
  Llama 3 70B cut to 12 layers: model=llama3_70b model.config.num_hidden_layers=12
  nanotron Llama 1B: model=llama3_8b model.config.hidden_size=2048 model.config.num_hidden_layers=16 model.config.num_attention_heads=32 model.config.num_key_value_heads=32 model.config.intermediate_size=8192 model.config.vocab_size=131072 model.config.tie_word_embeddings=true
  nanotron Llama 3B: model=llama3_8b model.config.hidden_size=3072 model.config.num_hidden_layers=28 model.config.num_attention_heads=32 model.config.num_key_value_heads=32 model.config.intermediate_size=8192 model.config.vocab_size=131072 model.config.tie_word_embeddings=true
  nanotron Llama 8B: model=llama3_8b model.config.hidden_size=4096 model.config.num_hidden_layers=32 model.config.num_attention_heads=32 model.config.num_key_value_heads=32 model.config.intermediate_size=14336 model.config.vocab_size=131072 model.config.tie_word_embeddings=false
sources:
  - name: torchtitan
    file: https://github.com/pytorch/torchtitan/blob/b5bcd76c66d0acb1a08b176d9639425bc55e0b2a/benchmarks/llama3_h100_202412_torchtitan.md
    runs:
      - [A, Llama 3 8B, H100 500 W, 5762, world_size=8 batch_size=2 seq_len=8192 checkpointing=alternate compile=none]
      - [A, Llama 3 8B, H100 500 W, 6667, world_size=8 batch_size=2 seq_len=8192 checkpointing=alternate]
      - [A, Llama 3 8B, H100 500 W, 8532, world_size=8 batch_size=2 seq_len=8192 checkpointing=alternate precision=fp8]
      - [A, Llama 3 8B, H100 500 W, 5605, world_size=128 batch_size=2 seq_len=8192 checkpointing=alternate compile=none]
      - [A, Llama 3 8B, H100 500 W, 6514, world_size=128 batch_size=2 seq_len=8192 checkpointing=alternate]
      - [A, Llama 3 8B, H100 500 W, 8380, world_size=128 batch_size=2 seq_len=8192 checkpointing=alternate precision=fp8]
      - [A, Llama 3 8B, H100 500 W, 3890, world_size=8 batch_size=1 seq_len=32768 checkpointing=full precision=fp8]
      - [A, Llama 3 8B, H100 500 W, 2540, world_size=8 batch_size=1 seq_len=65536 checkpointing=full parallel.context=2 precision=fp8, "it has ring attention"]
      - [A, Llama 3 8B, H100 500 W, 1071, world_size=8 batch_size=1 seq_len=131072 checkpointing=full parallel.context=4 precision=fp8, "it has ring attention"]
      - [A, Llama 3 8B, H100 500 W, 548, world_size=8 batch_size=1 seq_len=262144 checkpointing=full parallel.context=8 precision=fp8, "it has ring attention"]
      - [A, Llama 3 70B, H100 500 W, 829, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8 precision=fp8, "it casts before it gathers, and gathers float8"]
      - [A, Llama 3 70B, H100 500 W, 876, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8 precision=fp8, "it overlaps the tensor axis"]
  - name: torchtitan
    file: https://github.com/pytorch/torchtitan/blob/b5bcd76c66d0acb1a08b176d9639425bc55e0b2a/benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md
    runs:
      - [A, Llama 3 70B, H100 500 W, 597.3, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8]
      - [A, Llama 3 70B, H100 500 W, 652.4, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8, "it overlaps the tensor axis"]
      - [A, Llama 3 70B, H100 500 W, 809.8, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8 precision=fp8, "it casts before it gathers, and gathers float8"]
      - [A, Llama 3 70B, H100 500 W, 942.4, world_size=256 batch_size=16 seq_len=8192 checkpointing=full parallel.tensor=8 precision=fp8, "it overlaps the tensor axis"]
      - [A, Llama 3 8B, H100 500 W, 4378, world_size=64 batch_size=12 seq_len=8192 checkpointing=alternate parallel.tensor=8]
      - [A, Llama 3 8B, H100 500 W, 4809.4, world_size=64 batch_size=12 seq_len=8192 checkpointing=alternate parallel.tensor=8, "it overlaps the tensor axis"]
      - [A, Llama 3 8B, H100 500 W, 5078.1, world_size=64 batch_size=12 seq_len=8192 checkpointing=alternate parallel.tensor=8 precision=fp8, "it casts before it gathers, and gathers float8"]
      - [A, Llama 3 8B, H100 500 W, 5570.1, world_size=64 batch_size=12 seq_len=8192 checkpointing=alternate parallel.tensor=8 precision=fp8, "it overlaps the tensor axis"]
  - name: torchao
    file: https://github.com/pytorch/ao/blob/36027d82d1ad9949597ea16002ff4940374b1b94/docs/source/workflows/training.md
    runs:
      - [A, Llama 3 8B, H100, 6150, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate]
      - [A, Llama 3 8B, H100, 7689.5, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8]
      - [A, Llama 3 8B, H100, 6768, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8, "it scales float8 by rows"]
      - [A, Llama 3 8B, MI300X, 5376.5, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate]
      - [A, Llama 3 8B, MI300X, 6166, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8]
      - [A, Llama 3 8B, MI300X, 5891, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8, "it scales float8 by rows"]
      - [B, Llama 3 8B, B200, 8307.5, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate, "its power is limited, by an unstated amount"]
      - [B, Llama 3 8B, B200, 10417, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8, "its power is limited, by an unstated amount"]
      - [B, Llama 3 8B, B200, 9969, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8, "it scales float8 by blocks; its power is limited, by an unstated amount"]
      - [B, Llama 3 8B, B200, 8640.5, world_size=8 batch_size=1 seq_len=8192 checkpointing=alternate precision=fp8, "it scales float8 by rows; its power is limited, by an unstated amount"]
  - name: NeMo AutoModel
    file: https://github.com/NVIDIA-NeMo/Automodel/blob/36044ad3d139363fb6c73c24af2e7c6b65ec52f6/docs/performance-summary.mdx
    runs:
      - [B, Llama 3 8B, H100, 12472.9, world_size=1 batch_size=2 seq_len=4096 grad_accum=16 lora.rank=16]
      - [B, Llama 3 70B, H100, 1091.85, world_size=8 batch_size=2 seq_len=4096 grad_accum=4 checkpointing=full parallel.tensor=2 lora.rank=16, "it overlaps the tensor axis"]
      - [B, Qwen2.5 32B, H100, 2250.31, world_size=8 batch_size=2 seq_len=4096 grad_accum=4 checkpointing=full parallel.tensor=2 lora.rank=16]
      - [B, Llama 3 70B, H100, 984.85, world_size=16 batch_size=2 seq_len=4096 grad_accum=2 checkpointing=full parallel.tensor=2 lora.rank=16, "it overlaps the tensor axis"]
      - [B, Llama 3 70B, H100, 866.77, world_size=64 batch_size=1 seq_len=8192 grad_accum=4 checkpointing=full parallel.context=2]
      - [B, Qwen3 30B-A3B, H100, 12040, world_size=8 batch_size=4 seq_len=4096 grad_accum=16 checkpointing=full parallel.expert=8]
      - [B, GPT-OSS 20B, H100, 13058, world_size=8 batch_size=2 seq_len=4096 grad_accum=16 parallel.expert=8, "it has a fused attention kernel, which transformers' gpt-oss lacks"]
  - name: torchtune
    file: https://github.com/pytorch/torchtune/blob/bd2a0fc7c31430972728494fa01aaeeb0ebf1ba1/README.md
    keys: recipe=tuned tuned.others=false tuned.fused_optimizer=true
    runs:
      - [A, Llama 3.2 3B, A100, 7075, world_size=1 batch_size=2 seq_len=4096 parallel=none compile=none]
      - [A, Llama 3.2 3B, A100, 8998, world_size=1 batch_size=2 seq_len=4096 parallel=none compile.scope=model]
      - [A, Llama 3.2 3B, A100, 9174, world_size=1 batch_size=2 seq_len=4096 parallel=none tuned.chunked_loss=true tuned.compiled_loss=true]
      - [A, Llama 3.2 3B, A100, 7210, world_size=1 batch_size=2 seq_len=4096 checkpointing=full parallel=none tuned.chunked_loss=true tuned.compiled_loss=true]
      - [A, Llama 3.2 3B, A100, 7309, world_size=1 batch_size=2 seq_len=4096 checkpointing=full parallel=none tuned.chunked_loss=true tuned.compiled_loss=true]
      - [B, Llama 3.2 3B, A100, 8210, "world_size=1 batch_size=2 seq_len=4096 checkpointing=full parallel=none lora.rank=64 lora.targets=[q_proj,v_proj,o_proj,gate_proj,up_proj,down_proj] tuned.chunked_loss=true tuned.compiled_loss=true", "it offloads activations"]
      - [B, Llama 3 70B, A100, 437.125, "world_size=8 batch_size=2 seq_len=2048 checkpointing=full lora.rank=16 lora.targets=[q_proj,v_proj,o_proj,gate_proj,up_proj,down_proj] tuned.chunked_loss=true tuned.compiled_loss=true"]
  - name: LLM Foundry
    file: https://github.com/mosaicml/llm-foundry/blob/8c8dd48f72168c5d51e2f7b151595892a8fba43d/scripts/train/benchmarking/README.md
    runs:
      - [B, MPT 70B, H100, 1007, world_size=512 batch_size=8 seq_len=2048 checkpointing=full compile=none]
      - [B, MPT 70B, H100, 1058, world_size=128 batch_size=8 seq_len=2048 checkpointing=full compile=none]
      - [B, MPT 7B, H100, 9670, world_size=512 batch_size=6 seq_len=2048 compile=none]
      - [B, MPT 7B, H100, 10119, world_size=256 batch_size=6 seq_len=2048 compile=none]
      - [B, MPT 7B, H100, 10475, world_size=128 batch_size=6 seq_len=2048 compile=none]
      - [B, MPT 1B, H100, 39837, world_size=512 batch_size=12 seq_len=2048 parallel.reshard_after_forward=false compile=none]
      - [B, MPT 1B, H100, 42555, world_size=256 batch_size=12 seq_len=2048 parallel.reshard_after_forward=false compile=none]
      - [B, MPT 70B, H100, 1039, world_size=64 batch_size=8 seq_len=2048 grad_accum=4 checkpointing=full compile=none]
      - [B, MPT 70B, H100, 882, world_size=32 batch_size=2 seq_len=2048 grad_accum=16 checkpointing=full compile=none]
      - [B, MPT 13B, H100, 4792, world_size=8 batch_size=2 seq_len=2048 compile=none]
      - [B, MPT 7B, H100, 1956, world_size=8 batch_size=1 seq_len=65536 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, H100, 3318, world_size=8 batch_size=2 seq_len=32768 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, H100, 6935, world_size=8 batch_size=8 seq_len=8192 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, H100, 10643, world_size=8 batch_size=6 seq_len=2048 compile=none]
      - [B, MPT 1B, H100, 45455, world_size=8 batch_size=14 seq_len=2048 compile=none]
      - [B, MPT 760M, H100, 63147, world_size=8 batch_size=24 seq_len=2048 grad_accum=2 compile=none]
      - [B, MPT 3B, H100, 30586, world_size=8 batch_size=10 seq_len=2048 grad_accum=6 precision=fp8]
      - [B, MPT 70B, A100, 410, world_size=64 batch_size=8 seq_len=2048 grad_accum=4 checkpointing=full compile=none]
      - [B, MPT 70B, A100, 373, world_size=32 batch_size=2 seq_len=2048 grad_accum=16 checkpointing=full compile=none]
      - [B, MPT 30B, A100, 916, world_size=8 batch_size=3 seq_len=2048 grad_accum=21 checkpointing=full compile=none]
      - [B, MPT 7B, A100, 1013, world_size=8 batch_size=1 seq_len=65536 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, A100, 1672, world_size=8 batch_size=2 seq_len=32768 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, A100, 3206, world_size=8 batch_size=8 seq_len=8192 grad_accum=2 checkpointing=full compile=none]
      - [B, MPT 7B, A100, 4641, world_size=8 batch_size=6 seq_len=2048 grad_accum=2 compile=none]
      - [B, MPT 3B, A100, 10811, world_size=8 batch_size=10 seq_len=2048 grad_accum=2 compile=none]
      - [B, MPT 1B, A100, 20513, world_size=8 batch_size=14 seq_len=2048 grad_accum=4 compile=none]
      - [B, MPT 760M, A100, 32434, world_size=8 batch_size=24 seq_len=2048 grad_accum=2 compile=none]
      - [B, MPT 125M, A100, 142830, world_size=8 batch_size=40 seq_len=2048 grad_accum=2 compile=none]
  - name: SimuMax
    file: https://github.com/MooreThreads/SimuMax/blob/4dcaae513ba7679d56c116a17cd4a691ec41e252/docs/b200/b200_release_v1.2_summary.md
    keys: recipe=tuned tuned.keep_gathered=false tuned.recompute_pointwise=false tuned.optimizer_in_backward=false parallel.sync_micro_steps=false
    runs:
      - [B, Llama 3 70B cut to 12 layers, B200, 11291.5, world_size=8 batch_size=1 seq_len=4096 grad_accum=4 parallel.reshard_after_forward=false parallel.tensor=2]
      - [B, Llama 3 70B cut to 12 layers, B200, 9995.1, world_size=8 batch_size=1 seq_len=4096 grad_accum=4 parallel.reshard_after_forward=false parallel.tensor=4]
      - [B, Llama 3 70B cut to 12 layers, B200, 7290.9, world_size=8 batch_size=1 seq_len=4096 grad_accum=4 parallel.reshard_after_forward=false parallel.tensor=8]
      - [B, Llama 3 70B cut to 12 layers, B200, 9319.7, world_size=8 batch_size=1 seq_len=32768 grad_accum=4 parallel.reshard_after_forward=false parallel.tensor=2 parallel.context=4]
      - [B, Llama 3 70B cut to 12 layers, B200, 9266.4, world_size=8 batch_size=1 seq_len=32768 grad_accum=4 parallel.reshard_after_forward=false parallel.context=8]
      - [B, Llama 3 70B cut to 12 layers, B200, 5791.6, world_size=8 batch_size=1 seq_len=131072 grad_accum=4 parallel.reshard_after_forward=false parallel.tensor=2 parallel.context=4]
      - [B, Llama 3 70B cut to 12 layers, B200, 5798.7, world_size=8 batch_size=1 seq_len=131072 grad_accum=4 parallel.reshard_after_forward=false parallel.context=8]
  - name: nanotron
    file: https://github.com/vinjn/nanotron-ultrascale-playbook/blob/924e4d0b88e065a9a5198d75b113da1cf3bd4473/assets/data/benchmarks/benchmarks_interactive.html
    keys: parallel.sync_micro_steps=false
    runs:
      - [B, nanotron Llama 1B, H100, 40150, world_size=8 batch_size=2 seq_len=4096 grad_accum=16 parallel=ddp]
      - [B, nanotron Llama 1B, H100, 39273, world_size=8 batch_size=1 seq_len=4096 grad_accum=32 parallel=ddp]
      - [B, nanotron Llama 1B, H100, 39006, world_size=8 batch_size=1 seq_len=4096 grad_accum=32 parallel.reshard_after_forward=false]
      - [B, nanotron Llama 3B, H100, 16341, world_size=8 batch_size=1 seq_len=4096 grad_accum=32 parallel.reshard_after_forward=false]
      - [B, nanotron Llama 3B, H100, 15997, world_size=8 batch_size=2 seq_len=4096 grad_accum=16 parallel.reshard_after_forward=false]
      - [B, nanotron Llama 8B, H100, 7141, world_size=8 batch_size=1 seq_len=4096 grad_accum=64 parallel.reshard_after_forward=false parallel.tensor=2]
      - [B, nanotron Llama 8B, H100, 6268, world_size=8 batch_size=1 seq_len=4096 grad_accum=128 parallel=hsdp parallel.replicate=2 parallel.tensor=4]
      - [B, nanotron Llama 8B, H100, 6238, world_size=8 batch_size=1 seq_len=4096 grad_accum=128 parallel.reshard_after_forward=false parallel.tensor=4]
      - [B, nanotron Llama 8B, H100, 5909, world_size=8 batch_size=8 seq_len=4096 grad_accum=32 parallel.tensor=8]
      - [B, nanotron Llama 8B, H100, 3616, world_size=8 batch_size=1 seq_len=4096 grad_accum=256 parallel.tensor=8]
