"""Image classifiers and vision-language models, from their configs alone."""

import json

import pytest
import torch
import transformers
from hub_models import TEXT, add_tokenizer
from planning import plan
from ranks_pool import TINY, cpu_ranks
from shrunken import shrunken

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.workload.assemble import build_plain
from distbench.workload.prepare import prepare

CHECK = ("compile=none", "accuracy=only")
FOUR_BY_FOUR = {"vision_config": {"image_size": 56, "patch_size": 14}}


def prepared(*keys):
    return prepare(load_config([*TINY, "compile=none", *keys]), cpu_ranks(2))


def describing(model_type, folder, **settings):
    keys = shrunken(model_type, folder, **FOUR_BY_FOUR | settings)
    return (*keys, "model.kind=image_text_to_text", "batch_size=2", "seq_len=48")


def loss_and_gradients(workload, shift=0.0):
    model = build_plain(workload, torch.device("cpu"), lambda weight: weight + shift)
    [batch] = workload.step_batches(0)
    output = model(**batch)
    output.loss.backward()
    return batch, output, {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    ("model_type", "settings", "image_tokens"),
    [
        ("llava", {}, 16),
        # The whole image, and two tiles side by side with a line break after each of their four rows.
        ("llava_next", {"image_grid_pinpoints": [[112, 112], [56, 112]]}, 16 + 4 * (8 + 1)),
        ("qwen2_5_vl", {}, 4),
        ("mistral3", {}, 4),
        ("gemma3", {"mm_tokens_per_image": 4}, 4),
        ("paligemma", {}, 16),
        ("idefics3", {}, 4),
        ("lfm2_vl", {}, 4),
        ("blip-2", {}, 32),
        ("git", {}, 0),
    ],
)
def test_image_fills_its_positions_unlabelled_and_trains_the_tower(
    tmp_path, model_type, settings, image_tokens
):
    workload = prepared(*describing(model_type, tmp_path, **settings), "seq_len=64")
    batch, _, gradients = loss_and_gradients(workload, shift=0.01)  # Gemma 3's projector starts at 0
    placeholder = getattr(workload.batches.model, "image_token_id", -1)
    is_image = batch["input_ids"] == placeholder
    assert is_image.sum(1).tolist() == [image_tokens] * 2 and (batch["labels"][is_image] == -100).all()
    assert (batch["labels"][:, image_tokens + 2 :] >= 0).all()
    assert workload.batches.count_tokens(batch, 64) == batch["input_ids"].numel() == 128
    assert next(gradient for name, gradient in gradients.items() if "patch_" in name).abs().sum() > 0
    assert workload.config.model.min_seq_len == image_tokens + 4


@pytest.mark.parametrize(("model_type", "marked"), [("gemma3", range(1, 5)), ("paligemma", range(18, 48))])
def test_token_types_mark_what_the_processor_marks(tmp_path, model_type, marked):
    settings = {"mm_tokens_per_image": 4} if model_type == "gemma3" else {}
    [batch] = prepared(*describing(model_type, tmp_path, **settings)).step_batches(0)
    assert batch["token_type_ids"][0].nonzero().flatten().tolist() == list(marked)


def test_loss_and_accuracy_are_those_of_the_next_token_of_the_text(single):
    keys = ("model=qwen3_vl_8b", "task=infer", "compile=none", "accuracy=false", "batch_size=64")
    workload, result = prepared(*keys), single.benchmark(*keys)
    batch, output, _ = loss_and_gradients(workload)
    logits, text = output.logits[:, 5:-1], batch["input_ids"][:, 6:]
    assert result.quality.first_loss == pytest.approx(
        torch.nn.functional.cross_entropy(logits.mT, text).item()
    )
    assert result.quality.token_accuracy == pytest.approx((logits.argmax(-1) == text).float().mean().item())
    assert result.model.token_unit == "input token; 4 of each row stand for one image of 32 x 32 pixels"


def test_reference_looks_up_the_positions_that_fp32_does(pair, tmp_path):
    seven_by_seven = {"image_size": 98, "patch_size": 14}
    result = pair.benchmark(
        *describing("idefics2", tmp_path, vision_config=seven_by_seven), "seq_len=72", *CHECK
    )
    assert (result.status, result.model.idle_parameters) == ("pass", 0)
    assert result.accuracy.baseline_error < 1e-5


def test_default_length_grows_to_hold_an_image_of_one_size(single, tmp_path):
    keys = describing("llava", tmp_path, vision_config={"image_size": 168, "patch_size": 14})
    result = single.benchmark(*keys, "seq_len=null", "compile=none", "accuracy=false")
    assert (result.config["seq_len"], result.eager.tokens_per_step) == (144 + 128, 2 * (144 + 128))
    assert "seq_len is 272 instead of 128, since an image alone fills 144 positions" in result.notes
    for asked in (["seq_len=128"], ["seq_len=null", "model.room_for_image=false"]):
        with pytest.raises(BadInput, match="must be 148 or more"):
            prepared(*keys, *asked)


def test_image_of_any_size_shrinks_to_leave_room_for_text():
    workload = prepared("model=qwen3_vl_8b", "model.config.vision_config.image_size=128")
    assert workload.facts.token_unit == "input token; 16 of each row stand for one image of 64 x 64 pixels"
    assert "64 x 64 pixels instead of 128 x 128" in workload.notes[-1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("seq_len=19", "fills 16 positions of a row, so the length must be 20 or more"),
        ("seq_len=32 compile=eager compile.dynamic=true", "which compile.dynamic halves"),
        ("task=generate", "model.kind=causal_lm"),
        ("model.config.image_token_index=600", "row 600 of an embedding that has 512"),
    ],
)
def test_refusal(tmp_path, keys, message):
    with pytest.raises(BadInput, match=message):
        prepared(*describing("llava", tmp_path), *keys.split())


def test_model_that_ignores_its_image_is_refused(tmp_path, monkeypatch):
    forward = transformers.LlavaModel.forward
    monkeypatch.setattr(
        transformers.LlavaModel,
        "forward",
        lambda self, **batch: forward(self, **batch | {"pixel_values": None}),
    )
    with pytest.raises(BadInput, match="no gradient leads from its loss to the image"):
        prepared(*describing("llava", tmp_path))


def test_default_is_images_unless_the_config_has_a_text_head_or_the_data_is_text(pair, tmp_path):
    llava = (*shrunken("llava", tmp_path / "llava", **FOUR_BY_FOUR), "seq_len=24")
    gemma = shrunken("gemma3", tmp_path / "gemma", **FOUR_BY_FOUR)
    assert [prepared(*keys).batches.kind for keys in (llava, gemma)] == ["image_text_to_text", "causal_lm"]
    add_tokenizer(tmp_path / "llava")
    result = pair.benchmark(*llava, f"data={TEXT}", "compile=none", "accuracy=false")
    assert result.model.idle_modules == ["model.vision_tower", "model.multi_modal_projector"]
    assert any("model.kind=image_text_to_text runs the images" in note for note in result.notes)


def test_tower_that_is_not_built_is_named(tmp_path):
    keys = shrunken("qwen3_5", tmp_path, architectures=["Qwen3_5ForConditionalGeneration"])
    assert "leaves out the vision tower; model.kind=image_text_to_text" in prepared(*keys).facts.changes[-1]


def test_classifier_counts_images_whatever_the_length(pair, tmp_path):
    transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8).save_pretrained(
        tmp_path
    )
    keys = ("model=hf", "size=full", f"model.hub={tmp_path}", "model.config.image_size=32", "batch_size=3")
    result = pair.benchmark(*keys, "compile=none")
    assert (result.status, result.model.token_unit) == ("pass", "image of 32 x 32 pixels")
    assert (result.eager.tokens_per_step, result.config["seq_len"]) == (2 * 3, 1)
    planned = plan(" ".join(keys))
    assert planned.tokens_per_s * planned.step_ms / 1000 == pytest.approx(8 * 3)
    with pytest.raises(BadInput, match="an image classifier has none"):
        prepared(*keys, "compile=eager", "compile.dynamic=true")


@pytest.mark.parametrize(
    ("settings", "shape", "dtype"),
    [
        ({"num_labels": 5}, (1,), torch.long),
        ({"num_labels": 1}, (1, 1), torch.float32),
        ({"num_labels": 5, "problem_type": "multi_label_classification"}, (1, 5), torch.float32),
    ],
)
def test_labels_suit_the_problem(tmp_path, settings, shape, dtype):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deit"} | sizes | settings))
    batch, output, _ = loss_and_gradients(prepared("model=hf", "size=full", f"model.hub={tmp_path}"))
    assert (batch["labels"].shape, batch["labels"].dtype) == (shape, dtype) and output.loss > 0
