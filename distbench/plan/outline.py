"""Looks at a model without weights, for the script of `export --to python`."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from distbench.config.hardware import Hardware
from distbench.config.schema import TEXT_KINDS, Config
from distbench.data.draws import text_config
from distbench.models.weights import build_skeleton
from distbench.plan.estimate import prepare_for
from distbench.results.outline import Outline

_AUTO_CLASSES = {"causal_lm": "CausalLM", "masked_lm": "MaskedLM", "seq2seq_lm": "Seq2SeqLM"}


def find_outline(config: Config, hardware: Hardware, world_size: int) -> Outline:
    workload = prepare_for(replace(config, data="synthetic", packing="auto"), hardware, world_size)
    skeleton = build_skeleton(workload.blueprint, config.seed, workload.device, to_fill=False)
    module, batches = skeleton.module, workload.batches
    found = Outline()
    if not config.model.build:
        found = _of_transformers(config, module, str(batches.kind), on_meta=not skeleton.notes)
    if batches.custom:
        return found
    if batches.kind in (*TEXT_KINDS, "image_text_to_text"):
        vocabulary = text_config(module.config).vocab_size
        return replace(found, vocabulary=vocabulary, leaves_out_images=batches.kind not in TEXT_KINDS)
    batch = batches.make(0, 0)
    tensors = {
        key: (list(value.shape), None if value.is_floating_point() else int(value.max()) + 1)
        for key, value in batch.items()
        if isinstance(value, Tensor)
    }
    return replace(found, tensors=tensors, constants={k: v for k, v in batch.items() if k not in tensors})


def _of_transformers(config: Config, module: Any, kind: str, on_meta: bool) -> Outline:
    import transformers

    name, built, asked = type(module).__name__, module.config, config.model.config
    if getattr(transformers, name, None) is not type(module):  # its code comes from the hub
        return Outline(f"AutoModelFor{_AUTO_CLASSES.get(kind, 'ImageTextToText')}", config=asked)
    if config.model.hub and not asked:
        return Outline(name, builds_on_meta=on_meta)
    # Ranks that skip different layers would hang, so a run has switched that off.
    steady = {key: value for key, value in vars(built).items() if "layerdrop" in key.replace("_", "")}
    values = built.to_diff_dict() if config.model.hub else asked | steady
    return Outline(name, type(built).__name__, values, on_meta)
