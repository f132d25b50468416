"""Pretrained weights are those of `from_pretrained`, and a rank reads only its own rows of them."""

import ctypes
import json
import platform
from unittest import mock

import pytest
import startup_memory
import torch
import transformers
from hub_models import EXPERTS, checkpoint, hub
from ranks_pool import RanksPool, cpu_ranks, live
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.models import conversions
from distbench.runtime.resources import _M_MMAP_THRESHOLD
from distbench.workload.prepare import prepare

SAFETENSORS = "model.safetensors"
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3 = {
    "text_config": SIZES | {"vocab_size": 301, "num_key_value_heads": 1, "head_dim": 16},
    "vision_config": SIZES | {"image_size": 28, "patch_size": 14},
    "mm_tokens_per_image": 4,
}


def pretrained(folder, *more):
    return hub(folder, "model.pretrained=true", "compile=none", *more)


def rewrite(folder, change):
    tensors = load_file(folder / SAFETENSORS)
    save_file(tensors | change(tensors), folder / SAFETENSORS, metadata={"format": "pt"})


def mixtral(folder):
    """Expert 10 sorts before expert 2, the ranks get 6 and 5, and each layer lies in several files."""
    checkpoint(folder, "mixtral", {"max_shard_size": "20KB"}, num_local_experts=11, **EXPERTS)


def qwen3_moe(folder):
    checkpoint(folder, "qwen3_moe", num_experts=3, **EXPERTS)


def stacked_already(folder):
    checkpoint(folder, "mixtral", {"save_original_format": False}, num_local_experts=3, **EXPERTS)


def gemma3(folder):
    checkpoint(folder, "gemma3", **GEMMA3)
    assert "language_model.model.norm.weight" in load_file(folder / SAFETENSORS)


def pickled(folder, tied=True, **save):
    """In two files, with tied weights, a transposed one, and one that starts inside its storage."""
    state = checkpoint(folder, tie_word_embeddings=True).state_dict()
    (folder / SAFETENSORS).unlink()
    if not tied:
        state["lm_head.weight"] = -state["lm_head.weight"]
    turned, inside = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
    state[turned] = state[turned].T.contiguous().T
    state[inside] = torch.cat([-state[inside], state[inside]])[len(state[inside]) :]
    places = {key: f"{int('layers.1' in key)}.bin" for key in state}
    for name in set(places.values()):
        torch.save({key: state[key] for key in state if places[key] == name}, folder / name, **save)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def tied_but_stored_apart(folder):
    checkpoint(folder, tie_word_embeddings=True)
    rewrite(folder, lambda stored: {"lm_head.weight": -stored["model.embed_tokens.weight"]})


def tied_and_stored_twice(folder):
    checkpoint(folder, tie_word_embeddings=True)
    rewrite(folder, lambda stored: {"lm_head.weight": stored["model.embed_tokens.weight"].clone()})


def with_a_stored_buffer(folder):
    layers = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    checkpoint(folder, "bart", **layers)
    rewrite(folder, lambda stored: {"final_logits_bias": torch.randn(1, 301)})


def loaded(ranks, overrides):
    with mock.patch.object(conversions, "PIECE_ELEMENTS", 2500), live(ranks, overrides) as (model, workload):
        state = workload.strategy.modules(model)[""].state_dict()
        whole = {name: v.full_tensor() if isinstance(v, DTensor) else v for name, v in state.items()}
        for names, shape in workload.parameter_shapes.items():  # experts may be sharded as one matrix
            whole |= {name: whole[name].view(shape) for name in names}
        return {name: value.numpy().copy() for name, value in whole.items()}, workload.facts, workload.notes


def assert_as_transformers_loads(folder, by_rank):
    head = (
        "AutoModelForSeq2SeqLM" if "bart" in (folder / "config.json").read_text() else "AutoModelForCausalLM"
    )
    plain = getattr(transformers, head).from_pretrained(folder, dtype=torch.float32)
    for state, facts, _ in by_rank:
        assert state.keys() == plain.state_dict().keys()
        assert [n for n, v in plain.state_dict().items() if not torch.equal(v, torch.tensor(state[n]))] == []
        assert facts.parameters == plain.num_parameters()


@pytest.mark.parametrize(
    "save",
    [
        *(mixtral, qwen3_moe, stacked_already, gemma3, pickled),
        *(tied_but_stored_apart, tied_and_stored_twice, with_a_stored_buffer),
    ],
)
def test_weights_are_exactly_those_of_transformers(pair, tmp_path, save):
    save(tmp_path)
    by_rank = pair.call(loaded, pretrained(tmp_path))
    assert_as_transformers_loads(tmp_path, by_rank)
    assert not any("whole model" in note for note in by_rank[0][2])


@pytest.mark.parametrize("parallel", ["hsdp", "ddp"])
def test_each_replica_gets_all_experts(pair, tmp_path, parallel):
    mixtral(tmp_path)
    assert_as_transformers_loads(tmp_path, pair.call(loaded, pretrained(tmp_path, f"parallel={parallel}")))


def test_a_checkpoint_from_before_torch_had_archives_is_loaded_whole_with_a_note(single, tmp_path):
    pickled(tmp_path, tied=False, _use_new_zipfile_serialization=False)
    by_rank = single.call(loaded, pretrained(tmp_path))
    assert_as_transformers_loads(tmp_path, by_rank)
    assert any("whole model" in note for note in by_rank[0][2])


def measure_experts(ranks, folder):
    # A lower threshold, so that these tensors go back to the kernel when freed, as a real model's do.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    full, tiny = (startup_memory.save_experts(ranks, str(folder), *size) for size in ((256, 8), (16, 1)))
    return startup_memory.measure(ranks, full, tiny)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux's counts and glibc's mallopt")
def test_a_rank_reads_its_shard_alone_and_holds_little_more(tmp_path):
    with RanksPool(2) as fresh:  # whose heaps have no holes from earlier tests
        by_rank = fresh.call(measure_experts, tmp_path)
    for peak, shard, largest_unit, read in by_rank:
        assert read == pytest.approx(shard / 2, rel=0.02)  # it is stored in bf16
        assert shard < peak < shard + largest_unit < 2 * shard


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        # ModelOpt keeps its settings in a file of its own, so config.json does not tell.
        (
            lambda stored: {UP: stored[UP].to(torch.float8_e4m3fn), f"{UP}_scale": torch.tensor(0.5)},
            f"is quantised: it stores {UP} as F8_E4M3",
        ),
        (lambda stored: {UP: stored[UP][:, :16].to(torch.uint8)}, f"is quantised: it stores {UP} as U8"),
        (lambda stored: {UP: stored[UP][:8].clone()}, r"shape \(8, 32\), and the model's is \(16, 32\)"),
    ],
)
def test_refused_by_what_is_stored(tmp_path, change, message):
    checkpoint(tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(BadInput, match=message):
        prepare(load_config(pretrained(tmp_path)), cpu_ranks(1))


def test_a_lost_expert_and_a_cut_file_are_refused(tmp_path):
    qwen3_moe(tmp_path)
    path, config = tmp_path / SAFETENSORS, load_config(pretrained(tmp_path))
    save_file({key: value.clone() for key, value in load_file(path).items() if "experts.1." not in key}, path)
    with pytest.raises(BadInput, match=r"experts\.\w+ with the shape \(2, "):
        prepare(config, cpu_ranks(1))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BadInput, match="is damaged"):
        prepare(config, cpu_ranks(1))
