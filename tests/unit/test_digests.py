"""A digest changes with the work, and with nothing else."""

import hashlib
import json
import os
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from distbench.config.compose import load_config
from distbench.workload import digests
from distbench.workload.digests import find_digests

TEXT = "Café “quoted” costs €5.\nA second line\n"


def digests_of(*overrides):
    return find_digests(load_config(overrides))


@pytest.mark.parametrize("model", ["llama", "toy", "nanogpt"])
def test_a_model_of_the_catalogue_has_none_so_that_upgrades_compare(model):
    assert digests_of(f"model={model}") == {}


def test_data_is_its_text_however_it_is_saved_and_however_much_a_run_reads(tmp_path):
    def of(content, *more):
        (tmp_path / "a.txt").write_bytes(content)
        return digests_of(f"data={tmp_path / 'a.txt'}", *more)

    # Stored results hold such digests, so they must never change.
    expected = {"data": hashlib.sha256(TEXT.encode()).hexdigest()[:16]}
    assert of(TEXT.encode()) == of(TEXT.encode(), "steps=500", "seq_len=8") == expected
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert of(TEXT.replace("\n", "\r\n").encode(encoding)) == expected
    assert of((json.dumps({"text": TEXT, "id": 1}) + '\n{"cut').encode()) == expected
    assert of(TEXT.replace("5", "6").encode()) != expected


def test_a_huge_file_is_read_only_as_far_as_a_run_can(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("word " * 1000)
    found = []
    for size in (2**27, 2**40):  # sparse
        os.truncate(path, size)
        found.append(digests_of(f"data={path}"))
    assert found[0] == found[1] != {"data": digests.UNREADABLE}


def test_a_hub_config_is_its_settings(tmp_path):
    def of(**stored):
        (tmp_path / "config.json").write_text(json.dumps(stored, indent=len(stored)))
        return digests_of("model=hf", f"model.hub={tmp_path}")["hub_config"]

    first = of(hidden_act="silu", torch_dtype="bfloat16")
    assert of(transformers_version="9", dtype="bfloat16", hidden_act="silu") == first
    assert of(hidden_act="relu", torch_dtype="bfloat16") != first


@pytest.mark.parametrize(
    ("name", "file", "before", "after"),
    [
        ("tokenizer", "tokenizer.json", '{"vocab": ["a"]}', '{"vocab": ["b"]}'),
        ("end_tokens", "generation_config.json", '{"eos_token_id": 1}', '{"eos_token_id": 2}'),
        ("weights", "pytorch_model.bin", "one", "two"),
        ("model_source", "layers.py", "WIDTH = 1", "WIDTH = 2"),
    ],
)
def test_each_file_of_a_hub_model_changes_its_own_digest(tmp_path, name, file, before, after):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModelForCausalLM": "own.Model"}}')
    (tmp_path / "own.py").write_text("from .layers import WIDTH")
    keys = ("model.pretrained=true", "model.trust_remote_code=true", "task=generate", f"data={__file__}")
    found = []
    for content in (before, after):
        (tmp_path / file).write_text(content)
        found.append(digests_of("model=hf", f"model.hub={tmp_path}", *keys))
    assert [key for key in found[0] if found[0][key] != found[1][key]] == [name]


@pytest.mark.parametrize("budget", [2**26, 2**13])
def test_weights_are_their_values_however_they_are_divided(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(digests, "_MOST_WEIGHT_BYTES", budget)  # the smaller one makes it sample

    def of(folder, *shards):
        folder.mkdir()
        places = {key: f"{index}.safetensors" for index, shard in enumerate(shards) for key in shard}
        for index, shard in enumerate(shards):
            save_file(shard, folder / f"{index}.safetensors", metadata={"saved": folder.name})
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return digests_of("model=hf", f"model.hub={folder}", "model.pretrained=true")["weights"]

    a, b = np.random.default_rng(0).normal(size=(2, 100, 100))
    whole = of(tmp_path / "whole", {"a": a, "b": b})
    assert of(tmp_path / "parts", {"b": b}, {"a": a}) == whole != digests.UNREADABLE
    b[50] += 1
    assert of(tmp_path / "tuned", {"a": a, "b": b}) != whole


OWN = {
    "own_net.py": "import torch, installed\ndef build():\n    from own_parts.blocks import Block\n",
    "own_parts/__init__.py": "",
    "own_parts/blocks.py": "from . import sizes\nclass Block:\n    scale = 1\n",
    "own_parts/sizes.py": "WIDTH = 0\n",
    "own_parts/unused.py": "",
    "own_rows.py": "def batch(): return 1\n",
    "lib/installed.py": "",
    "lib/installed-1.dist-info/METADATA": "",
}


@pytest.mark.parametrize(
    ("file", "content", "changed"),
    [
        ("own_rows.py", "def batch(): return 2\n", ["batch_source"]),
        ("own_parts/blocks.py", "from . import sizes\nclass Block:\n    scale = 2\n", ["model_source"]),
        ("own_parts/sizes.py", "WIDTH = None\n", ["model_source"]),
        ("own_rows.py", '\ufeff"""Rows."""\r\ndef batch():  # one\r\n    return (1)\r\n', []),
        ("own_parts/unused.py", "x = 1", []),
        ("lib/installed.py", "upgraded = True", []),
    ],
)
def test_a_models_source_is_the_code_that_it_imports_from_the_user(
    tmp_path, monkeypatch, file, content, changed
):
    def of(root, files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text.encode())
        monkeypatch.setattr(sys, "path", [str(root), str(root / "lib"), *sys.path])
        return digests_of("model=custom", "model.build=own_net.build", "model.batch=own_rows:batch")

    before, after = of(tmp_path / "one", OWN), of(tmp_path / "two", OWN | {file: content})
    assert [name for name in ("model_source", "batch_source") if before[name] != after[name]] == changed
