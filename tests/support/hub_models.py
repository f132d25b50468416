"""Keys and sizes for model=hf."""

import transformers
from paths import FIXTURES

TEXT = FIXTURES / "prose.txt"
SMALL = {"vocab_size": 301, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def hub(source, *more):
    return ("model=hf", "size=full", f"model.hub={source}", "seq_len=16", *more)


SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT_MODEL = SIZES | {"vocab_size": 256, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def saved(folder, model_type, **settings):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    return ("model=hf", "size=full", f"model.hub={folder}", "batch_size=2", "seq_len=16")


def llama4(folder, top_k=1):
    experts = {"num_local_experts": 16, "num_experts_per_tok": top_k, "attention_chunk_size": 8}
    return saved(folder, "llama4_text", **TEXT_MODEL | experts)
