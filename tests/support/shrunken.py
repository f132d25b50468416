"""Small configs for any architecture with a vision tower, made from transformers' defaults."""

import re

import transformers

_SIZES = {
    r"(?!patch_)(.*_)?(hidden_size|embed_dim|hidden_dim|projection_dim|proj_dim)|d_model|output_dim": 64,
    r".*(intermediate_size(_mlp)?|ffn_dim)|d_ff|mlp_dim|projector_(in|out)put_dim": 64,
    r"(.*_)?(num_attention_heads|num_heads|attention_heads|num_key_value_heads)": 4,
    r"(.*_)?head_dim|d_kv": 16,
    r"num_hidden_layers|num_layers|depth|encoder_layers|decoder_layers|num_global_layers": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k|top_k_experts": 2,
    r"(.*_)?vocab_size(_per_layer_input)?": 512,
}
_LISTS = {
    "mrope_section": [2, 2, 4],
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
    "cross_attention_layers": [1],
    "intermediate_layers_indices": [0],
}


def shrunken(model_type, folder, **settings):
    """Saves the config. The images keep their size, unless `settings` say otherwise."""
    config_class, tokens = transformers.CONFIG_MAPPING[model_type], {}

    def shrink(values):
        for by_layer in ("per_layer_config", "out_features", "out_indices", "stage_names"):
            values.pop(by_layer, None)
        for key, value in values.items():
            if not isinstance(key, str):
                continue
            if isinstance(value, dict):
                shrink(value)
            elif re.fullmatch(r".*_token_(id|index)|image_patch_id", key) and not isinstance(value, float):
                special = key.startswith(("image_token", "video_token")) or value is not None
                values[key] = (
                    tokens.setdefault(key.rpartition("_")[0], 511 - len(tokens)) if special else None
                )
            elif isinstance(value, int) and value > 0 and not isinstance(value, bool):
                values[key] = next((size for keys, size in _SIZES.items() if re.fullmatch(keys, key)), value)
            elif isinstance(value, list | tuple):
                values[key] = _LISTS.get(key, value[-2:] if re.search("layer_types|_layers$", key) else value)
        if isinstance(rope := values.get("rope_parameters"), dict) and "vocab_size" in values:
            rope |= {"mrope_section": _LISTS["mrope_section"]} if multimodal_rope else {}
            for holder in (rope, values):
                holder |= {"partial_rotary_factor": 1.0} if "partial_rotary_factor" in holder else {}
        return values

    values = config_class().to_dict()
    multimodal_rope = "spatial_merge_size" in (values.get("vision_config") or ())
    shrink(values)
    for key, value in settings.items():
        values[key] = (values[key] or {}) | value if isinstance(value, dict) else value
    config_class(**values).save_pretrained(folder)
    return ("model=hf", "size=full", f"model.hub={folder}")
