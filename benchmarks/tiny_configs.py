"""Tiny configs for the causal language models of transformers, from their defaults by the keys' names."""

import re
from typing import Any

import transformers

VOCABULARY = 509  # a prime, so that no degree divides it
_LEAST_LAYERS, _MOST_LAYERS = 2, 6
_SIZES = {
    r"(.*_)?(hidden_size|embed_dim|hidden_dim|embedding_size)|d_model|n_embd|dim": 64,
    r".*(intermediate_size(_mlp)?|intermediate_dim|ffn_dim|ffn_hidden_size)|d_ff|n_inner|mamba_d_ssm": 128,
    r"(.*_)?(num_attention_heads|num_heads|n_heads|attention_heads|num_value_heads|num_key_heads)|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(.*_)?(head_dim|head_size|state_size|d_state|lora_rank)|d_kv|hidden_size_per_layer_input": 16,
    r"(.*_)?num_(local_|routed_)?experts|n_routed_experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group|num_expert_group|zero_expert_num": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups": 1,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|(mamba_)?chunk_size": 8,
    r"(.*_)?vocab_size(_.*)?": VOCABULARY,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"mamba_(d_head|head_dim)": 32,
}
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)
# What the defaults leave unset, or what the rules above get wrong.
_INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": None},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "dots3_note_text": {"per_layer_config": {}},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "kolibri1_1": {
        "index_layers": [4],
        "index_pool_size": 16,
        "index_num_heads": 2,
        "index_num_sink_tokens": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in _INDEXER.items()},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind().to_dict()) | _SETTINGS.get(model_type, {}))


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    depth = next((values[key] for key in _DEPTHS if isinstance(values.get(key), int)), None)
    by_layer = [key for key, each in values.items() if isinstance(each, list) and len(each) == depth]
    kept = _one_of_each_kind(list(zip(*(values[key] for key in by_layer), strict=True)))
    small: dict[str, Any] = {}
    for key, value in values.items():
        if key in by_layer:
            small[key] = [_size(key, value[layer]) for layer in kept]
        elif key in _DEPTHS:
            small[key] = len(kept)
        elif key == "per_layer_config":
            continue
        elif isinstance(value, dict) and all(isinstance(each, str) for each in value):
            small[key] = _shrunk(value)
        elif re.fullmatch(r".*_token_(id|index)", key) and value is not None:
            small[key] = 0 if key.startswith("pad") else 1
        elif re.search("drop|jitter", key) and isinstance(value, float):
            small[key] = 0.0  # so that two runs have the same losses
        elif re.search("key_value_heads$", key):
            small[key] = 4 if value == values.get("num_attention_heads") else 2
        else:
            small[key] = _size(key, value)
    if "qk_rope_head_dim" in small and "head_dim" in small:
        small["head_dim"] = 8 if values["head_dim"] == values["qk_rope_head_dim"] else 16
    if "mrope_section" in small:
        small["mrope_section"] = [1, 1, round(8 * small.get("partial_rotary_factor", 1)) - 2]
    return small


def _size(key: str, value: Any) -> Any:
    sizes = (size for keys, size in reversed(_SIZES.items()) if re.fullmatch(keys, key))
    if type(value) is not int or value <= 0:
        return value
    return 8 if re.fullmatch(r"qk_(rope|nope)_head_dim", key) else next(sizes, value)


def _one_of_each_kind(layers: list[tuple[Any, ...]]) -> list[int]:
    """The layers to keep, given what the config's lists say of each."""
    kinds = list(map(repr, layers))
    firsts = sorted({kinds.index(kind) for kind in kinds})[:_MOST_LAYERS]
    return sorted({*firsts, *range(_LEAST_LAYERS)})
