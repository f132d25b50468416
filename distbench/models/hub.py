"""Blueprints for the models of transformers: by class name, or from a hub id or folder."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module, get_relative_imports
from transformers.models.auto import modeling_auto

from distbench.common.textfile import read_text
from distbench.config.limits import excessive_count
from distbench.config.schema import ModelConfig
from distbench.errors import BadInput, first_line, unknown
from distbench.models.checkpoint import UNQUANTISED, Checkpoint
from distbench.models.repository import CONFIG, Folder, find_files, offline
from distbench.models.weights import Blueprint

# In the order of preference for a config that names no architecture and has several heads.
_HEADS = {
    "seq2seq_lm": ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "speech_seq2seq": ("AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    "masked_lm": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "causal_lm": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
}
# These come into question only for a config with none of those above, which has always run on text.
_IMAGE_HEADS = {
    "image_text_to_text": (
        "AutoModelForImageTextToText",
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
    "image_classification": (
        "AutoModelForImageClassification",
        modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
}
# Keys that configs take without declaring them.
_UNDECLARED_KEYS = ("attn_implementation", "experts_implementation", "decoder_start_token_id", "num_labels")
_OPTIONAL_KEY = re.compile(r'getattr\((?:self\.)?config, "(\w+)"')
_OPTIONAL_SETTING = re.compile(r'kwargs\.(?:get|pop)\("(\w+)"')
_MAX_JSON_CHARACTERS = 64_000_000

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def from_architecture(model: ModelConfig) -> Blueprint:
    assert model.architecture
    model_class = getattr(transformers, model.architecture, None)
    if getattr(model_class, "config_class", None) is None:
        raise unknown("model.architecture", model.architecture, dir(transformers))
    assert model_class is not None
    config, changes = _make_config(model_class.config_class, {}, model.config)
    return Blueprint(partial(_construct, model_class, config), model.kind, changes)


def from_hub(model: ModelConfig) -> Blueprint:
    """Downloads no weights."""
    assert model.hub
    files = find_files(model)
    with _loading(model.hub):
        if not (path := files.find(CONFIG)):
            raise BadInput(
                f"model.hub={model.hub} is a {'model' if files.commit else 'folder'} without {CONFIG}"
            )
        stored, folder = _read_json(path), str(path.parent)
        if problem := excessive_count(stored | model.config):
            raise BadInput(f"{model.hub}: {problem}")
        runs_own_code = "auto_map" in stored and model.trust_remote_code
        if runs_own_code:
            read = partial(transformers.AutoConfig.from_pretrained, files.name, revision=files.commit)
            config_class = type(files.load(partial(read, trust_remote_code=True)))
        elif stored.get("model_type") in transformers.CONFIG_MAPPING:
            config_class = transformers.CONFIG_MAPPING[stored["model_type"]]
        elif "auto_map" in stored:
            raise BadInput(
                f"{model.hub} runs its own code; if you trust it, add model.trust_remote_code=true"
            )
        else:
            raise unknown(
                "model_type in config.json", str(stored.get("model_type")), transformers.CONFIG_MAPPING
            )
        if model.pretrained and stored.get("quantization_config"):
            raise BadInput(f"{model.hub} is quantised; {UNQUANTISED}")
        config, changes = _make_config(config_class, stored | _special_tokens(files), model.config)
        kind = model.kind or _kind(config)
        auto, remote = _auto_class(config, kind), {"trust_remote_code": model.trust_remote_code}
        changes += _other_class(config, kind)
        if kind == "image_classification":  # DeiT has several classifiers, and transformers fails on None
            config.architectures = config.architectures or []
        make = partial(auto.from_config, dtype=torch.float32, **remote)
        config.name_or_path = files.name
        if runs_own_code and (reference := stored["auto_map"].get(auto.__name__)):
            # `from_config` takes no revision, so it finds the code in the commit's folder or in the cache.
            _fetch_code(files, reference)
            config.name_or_path, make = folder, offline()(make)
        construct = partial(_construct, make, config)
        if not model.pretrained:
            return Blueprint(construct, kind, changes, commit=files.commit)
        load = partial(_load_whole, auto, folder, config, remote)
        return Blueprint(
            construct, kind, changes, Checkpoint(files, config, construct, load), commit=files.commit
        )


def load_tokenizer(model: ModelConfig, needed: bool = True) -> Any:
    """Raises BadInput if there is none. One that is not `needed` is not worth a long wait for the hub."""
    files = find_files(model)

    def load() -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            files.name, revision=files.commit, trust_remote_code=model.trust_remote_code
        )
        # For a folder without tokenizer files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
            raise BadInput(f"{model.hub} has no tokenizer files, so data must be synthetic")
        return tokenizer

    with _loading(f"the tokenizer of {model.hub}"):
        for name in ("tokenizer_config.json", "tokenizer.json"):  # without them, another tokenizer may load
            files.find(name, needed=False)
        return files.load(load, needed)


def _fetch_code(files: Folder, reference: str) -> None:
    """`reference` is `module.Class`, after `repository--` if the code lies in another."""
    files.load(partial(get_class_from_dynamic_module, reference, files.name, revision=files.commit))
    # transformers skips an imported file of which it has kept a copy elsewhere.
    modules = [] if "--" in reference or not files.commit else [reference.partition(".")[0]]
    for module in modules:
        modules += set(get_relative_imports(files.get(f"{module}.py"))) - set(modules)


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise BadInput(f"cannot load {what}: {first_line(error)}") from error


def _read_json(path: Path) -> dict[str, Any]:
    content = json.loads(read_text(path, _MAX_JSON_CHARACTERS), object_hook=_decode_float)
    if not isinstance(content, dict):
        raise BadInput(f"{path} must hold a JSON object")
    return content


def _special_tokens(files: Folder) -> dict[str, Any]:
    """Those of generation_config.json, which transformers prefers, and which chat models extend."""
    found = files.find("generation_config.json", needed=False)
    stored = _read_json(found) if found else {}
    return {
        key: stored[key] for key in ("decoder_start_token_id", "eos_token_id") if stored.get(key) is not None
    }


def _decode_float(entry: dict[str, Any]) -> Any:
    """transformers stores infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def _make_config(
    config_class: Any, stored: dict[str, Any], overrides: dict[str, Any]
) -> tuple[Any, list[str]]:
    """Overrides go in before construction, so that what a config derives from them follows."""
    values = copy.deepcopy(stored)
    _override(config_class, values, overrides, "model.config")
    try:
        config = config_class(**values)
    except Exception as error:  # validation errors of transformers share no narrower base
        raise BadInput(f"{config_class.__name__} refuses its settings: {_last_line(error)}") from error
    return config, _steady(config)


def _override(config_class: Any, values: dict[str, Any], overrides: dict[str, Any], where: str) -> None:
    known = {*inspect.signature(config_class).parameters, *config_class.attribute_map, *values}
    known = (known - {"kwargs"}) | set(_UNDECLARED_KEYS)
    if "rope_parameters" in known:
        known.add("rope_theta")
    if known & {"num_channels", "in_channels", "patch_size"}:  # that of the batch, if the model takes any
        known.add("image_size")
    for key, value in overrides.items():
        if key not in known and key not in _keys_in_code(config_class):
            raise unknown(f"key of {config_class.__name__}: {where}", key, known, most=0)
        key = config_class.attribute_map.get(key, key)
        part_class = config_class.sub_configs.get(key)
        if hasattr(part_class, "attribute_map") and isinstance(value, dict):
            _override(part_class, values.setdefault(key, {}), value, f"{where}.{key}")
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            values[key].update(value)
        elif key == "rope_theta" and values.get("rope_parameters"):
            values["rope_parameters"][key] = value
        else:
            values[key] = value
    # A saved config lists one type for each layer, and refuses a list of another length.
    depth = values.get("num_hidden_layers")
    for key in ("layer_types", "mlp_layer_types"):
        if isinstance(depth, int) and values.get(key) and key not in overrides:
            values[key] = (values[key] * depth)[:depth]


def _keys_in_code(config_class: Any) -> set[str]:
    """Finds the keys that an architecture reads without declaring them, such as Qwen3-MoE's head_dim."""
    try:
        path = Path(inspect.getfile(config_class))
        of_config = path.read_text(encoding="utf-8")
        of_model = path.with_name(path.name.replace("configuration_", "modeling_")).read_text(
            encoding="utf-8"
        )
    except (OSError, TypeError):
        return set()
    return {*_OPTIONAL_SETTING.findall(of_config), *_OPTIONAL_KEY.findall(of_model)}


def _steady(config: Any, prefix: str = "") -> list[str]:
    """Switches off what has no place in a timed step, and says so."""
    changes = []
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            changes += _steady(value, f"{prefix}{key}.")
        elif "layerdrop" in key.replace("_", "") and value:
            setattr(config, key, 0.0)
            changes.append(f"{prefix}{key} {value} -> 0: ranks that skip different layers would hang")
        elif key == "use_cache" and value:
            config.use_cache = False
            changes.append(f"{prefix}use_cache off: only generation reads the KV cache")
    config.return_dict = True
    return changes


def _kind(config: Any) -> str:
    offered = [kind for kind, (auto, names) in _HEADS.items() if _has_head(config, auto, names)]
    if not offered:
        if kind := next((kind for kind, head in _IMAGE_HEADS.items() if _has_head(config, *head)), None):
            return kind
        raise BadInput(
            f"transformers has no causal, masked or sequence-to-sequence {config.model_type}, and none that "
            "classifies or describes images"
        )
    for kind in offered:
        # BART's one class stands under two heads, and the first is the one that it was trained with.
        if _HEADS[kind][1].get(config.model_type) in (config.architectures or ()):
            return kind
    if getattr(config, "is_decoder", False) and not config.is_encoder_decoder and "causal_lm" in offered:
        return "causal_lm"
    return offered[0]


def _auto_class(config: Any, kind: str) -> Any:
    heads, with_images = _HEADS | _IMAGE_HEADS, _IMAGE_HEADS["image_text_to_text"]
    if kind not in heads:
        raise unknown("model.kind for a hub model", kind, heads)
    # A vision-language model also runs without images.
    if kind == "causal_lm" and not _has_head(config, *heads[kind]) and _has_head(config, *with_images):
        return getattr(transformers, with_images[0])
    return getattr(transformers, heads[kind][0])


def _other_class(config: Any, kind: str) -> list[str]:
    """Says so if the model that is built lacks the config's vision tower, or has another head."""
    named = config.architectures or ()
    described = _IMAGE_HEADS["image_text_to_text"][1].get(config.model_type)
    causal = _HEADS["causal_lm"][1].get(config.model_type, described)
    if kind == "causal_lm" and described in named and causal != described:
        return [f"{causal} leaves out the vision tower; model.kind=image_text_to_text builds and runs it"]
    if kind == "image_classification" and named and "ForImageClassification" not in named[0]:
        return [f"an image classifier with {config.num_labels} classes stands in for {named[0]}"]
    return []


def _has_head(config: Any, auto: str, names: Mapping[str, Any]) -> bool:
    return config.model_type in names or auto in (getattr(config, "auto_map", None) or ())


def _construct(make: Callable[[Any], nn.Module], config: Any) -> nn.Module:
    try:
        return make(copy.deepcopy(config))
    except (ValueError, TypeError, KeyError, AssertionError, ZeroDivisionError, ImportError) as error:
        raise BadInput(f"cannot build {config.model_type} from its config: {first_line(error)}") from error


def _last_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()[:300]


def _load_whole(auto: Any, folder: str, config: Any, remote: dict[str, bool]) -> Any:
    with offline():
        return auto.from_pretrained(
            folder, config=copy.deepcopy(config), dtype=torch.float32, output_loading_info=True, **remote
        )
