"""Keys and sizes for model=hf."""

import transformers
from paths import FIXTURES
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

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


EXPERTS = {"intermediate_size": 16, "moe_intermediate_size": 16, "num_experts_per_tok": 2}


def checkpoint(folder, model_type="llama", save=None, **settings):
    """Saves a model in which no two weights are alike, not even those of its norms."""
    if model_type != "gemma3":
        settings = SMALL | {"num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 16} | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    head = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    model = getattr(transformers, head).from_config(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.bfloat16().save_pretrained(folder, **save or {})
    return model


def add_tokenizer(folder):
    """One token for each word of TEXT."""
    words = dict.fromkeys(["[UNK]", *TEXT.read_text().split()])
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
