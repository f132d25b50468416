"""Every YAML file builds at full size."""

import csv
import json

import pytest
import torch
from paths import CHECKOUT

from distbench.commands import models as catalogue
from distbench.config.compose import load_config
from distbench.models.blueprint import find_blueprint
from distbench.models.layout import find_layout

# (parameters, blocks) of the published checkpoints and of torchbench's variants.
PUBLISHED = {
    ("t5", "hf_T5", "hf_T5_generate"): (60_506_624, 12),
    ("t5_base", "hf_T5_base"): (222_903_552, 24),
    ("t5_large", "hf_T5_large"): (737_668_096, 48),
    ("bart", "hf_Bart"): (139_420_416, 12),
    ("bert", "hf_Bert"): (109_514_298, 12),
    ("bert_large",): (335_174_458, 24),
    ("hf_Bert_large",): (284_818_234, 24),
    ("albert", "hf_Albert"): (11_221_680, 1),
    ("distilbert", "hf_DistilBert"): (66_985_530, 6),
    ("roberta",): (124_697_433, 12),
    ("hf_Roberta_base",): (278_295_186, 12),
    ("bigbird", "hf_BigBird"): (128_111_286, 12),
    ("longformer", "hf_Longformer"): (148_711_257, 12),
    ("reformer", "hf_Reformer"): (5_976_192, 12),
    ("gpt2", "hf_GPT2"): (124_439_808, 12),
    ("gpt2_large", "hf_GPT2_large"): (774_030_080, 36),
    ("gpt_bigcode",): (1_124_886_528, 24),
    ("whisper",): (37_760_640, 8),
    ("hf_Whisper",): (8_307_458, 4),
    ("distil_whisper",): (394_375_168, 26),
    # distil_whisper's encoder, and a head of 1024 x 256 + 256 + 256 x 2 + 2.
    ("hf_distil_whisper",): (307_216_384 + 262_914, 24),
    ("clip",): (151_277_313, 24),
    ("stable_diffusion_unet",): (865_910_724, 16),
    ("nanogpt",): (124_439_808 + (50304 - 50257) * 768, 12),
    ("llama",): (2 * 32000 * 512 + 8 * (4 * 512 * 512 + 3 * 512 * 1536 + 2 * 512) + 512, 8),
    ("llama_v2_7b_16h",): (3_500_281_856, 16),
    ("llama2_7b",): (6_738_415_616, 32),
    ("llama3_8b",): (8_030_261_248, 32),
    ("llama3_70b",): (70_553_706_496, 80),
    ("llama3_1b",): (1_235_814_400, 16),
    ("qwen3_8b",): (8_190_735_360, 36),
    ("qwen3_32b",): (32_762_123_264, 64),
    ("qwen3_30b_a3b",): (30_532_122_624, 48),
    ("gemma3_27b",): (27_432_406_640 - 423_060_336, 62),  # without the vision tower and its projector
    ("gpt_oss_20b",): (20_914_757_184, 24),
    ("deepseek_v3",): (671_026_404_352, 61),  # without the layer for multi-token prediction
    ("qwen3_5_27b",): (26_895_998_464, 64),  # the language model alone
    ("vit",): (86_567_656, 12),
    ("qwen3_vl_8b",): (8_767_123_696, 27 + 36),
    ("mixtral",): (46_702_792_704, 32),
    ("toy",): (33 * 256 + 4 * (257 * 1024 + 1025 * 256) + 257 * 32, 4),
}
SIZES = {name: size for names, size in PUBLISHED.items() for name in names}
EXPECTED = CHECKOUT / "expected"


def test_listing_has_the_published_counts(capsys):
    assert catalogue.main(["--json"]) == 0
    listed = {entry["name"]: entry["parameters"] for entry in json.loads(capsys.readouterr().out)}
    assert listed == {name: parameters for name, (parameters, _) in SIZES.items()}


@pytest.mark.parametrize("name", SIZES)
def test_wrap_policy_matches_at_full_size(name):
    config = load_config([f"model={name}"])
    with torch.device("meta"):
        module = find_blueprint(config.model).construct()
    assert config.model.name == name
    assert len(find_layout(module, config.model).units) == SIZES[name][1]


@pytest.mark.parametrize("task", ["train", "infer"])
def test_expected_file_has_every_model_passing(task):
    with (EXPECTED / f"{task}.csv").open() as stream:
        assert {row["name"]: row["accuracy"] for row in csv.DictReader(stream)} == dict.fromkeys(
            SIZES, "pass"
        )


def test_bigbird_stays_block_sparse():
    config = load_config(["model=bigbird", "size=tiny"])
    for length, attention in (
        (config.model.min_seq_len, "block_sparse"),
        (config.model.min_seq_len - 1, "original_full"),
    ):
        model = find_blueprint(config.model).construct()
        model(input_ids=torch.ones(1, length, dtype=torch.long))
        assert model.bert.attention_type == attention


@pytest.mark.parametrize(
    ("name", "batch"),
    [("hf_T5", (8, 1024)), ("hf_T5_large", (2, 512)), ("hf_Reformer", (8, 4096)), ("nanogpt", (1, 64))],
)
def test_torchbench_batches(name, batch):
    config = load_config([f"model={name}"])
    assert (config.batch_size, config.seq_len) == batch
