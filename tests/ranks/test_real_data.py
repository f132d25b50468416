"""Whole runs on chats: their loss, their figures, and a check that can fail."""

import json
from unittest import mock

import pytest
import torch
from chat_files import CHATS, make_tokenizer
from hub_models import checkpoint
from ranks_pool import TINY, run_benchmark

from distbench.views.metrics import summary
from distbench.views.table import print_result

ON_CHATS = (f"data={CHATS}", "seq_len=256", "diagnose=false")
QUICK = ("compile=none", "accuracy=false")
RECORDS = [json.loads(line)["messages"] for line in CHATS.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("keys", [("packing=pad", "grad_accum=2"), ("packing=pack", "recipe=tuned")])
def test_the_first_loss_is_that_of_transformers_on_the_answers_one_by_one(pair, tmp_path, keys):
    model, tokenizer = checkpoint(tmp_path).float(), make_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    hub = ("model=hf", "size=full", f"model.hub={tmp_path}", "model.pretrained=true", "batch_size=2")
    result = pair.benchmark(*hub, *ON_CHATS, *QUICK, *keys)
    total, count = 0.0, 0
    for messages in RECORDS[: result.data.first_step_examples]:
        tokens, labels = [], []
        for message in messages:
            header = tokenizer.encode(f"<|start|>{message['role']}\n")
            said = tokenizer.encode(f"{message['content']}<|end|>\n")
            tokens += header + said
            labels += [-100] * len(header) + (said if message["role"] == "assistant" else [-100] * len(said))
        labelled = sum(label >= 0 for label in labels)
        total += labelled * model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item()
        count += labelled
    assert result.data.first_step_examples > 4  # the rows of a micro-step
    assert result.quality.first_loss == pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("attention", ["auto", "eager"])
def test_the_figures_count_real_tokens_and_what_they_need(single, attention, capsys):
    result = single.benchmark("model=llama", *ON_CHATS, *QUICK, "steps=3", f"attention={attention}")
    timed, arm = RECORDS[:6], result.eager
    lengths = [sum(len(f"{m['role']}: {m['content']}\n".encode()) for m in chat) for chat in timed]
    answers = sum(len(m["content"].encode()) + 1 for chat in timed for m in chat if m["role"] == "assistant")
    assert arm.tokens_per_step == pytest.approx(sum(lengths) / 3)
    assert arm.tokens_per_s == pytest.approx(1000 * arm.tokens_per_step / arm.step_ms)
    assert arm.sequences_per_s == pytest.approx(2000 / arm.step_ms)
    weights = 512 * 64 + 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 176)
    flops = sum(6 * weights * length + 2 * 12 * 64 * length**2 for length in lengths)
    assert arm.flops_per_step == pytest.approx(flops / 3)
    assert arm.mfu == pytest.approx(1000 * flops / 3 / arm.step_ms / result.peak.flops_per_s)
    assert result.data.padding_share == pytest.approx(1 - sum(lengths) / 6 / 256)
    assert result.data.labelled_share == pytest.approx(answers / sum(lengths))
    assert result.attention == summary(result)["attention"] == attention.replace("auto", "sdpa")
    assert summary(result)["data/padding_share"] == result.data.padding_share
    print_result(result)
    assert f"packing=pad: {result.data.padding_share:.1%} padding" in capsys.readouterr().out


@pytest.mark.parametrize(
    "keys",
    [
        "model=llama packing=pack checkpointing=selective grad_accum=2 steps=4",
        "model=nanogpt packing=pack parallel=ddp task=infer",
    ],
)
def test_ragged_batches_pass_on_one_graph(pair, keys):
    result = pair.benchmark(*ON_CHATS, *keys.split())
    assert (result.status, result.compile.graphs, result.compile.graph_breaks) == ("pass", 1, 0)
    assert result.attention_kernels == ["packed flash"]


def test_recomputing_packed_attention_adds_no_flops(single):
    keys = ("model=llama", *ON_CHATS, *QUICK, "packing=pack")
    plain, recomputed = (single.benchmark(*keys, f"checkpointing={mode}") for mode in ("none", "full"))
    assert recomputed.eager.flops_per_step == plain.eager.flops_per_step


def test_a_vision_language_model_packs_its_text_as_a_language_model_does(pair):
    result = pair.benchmark("model=qwen3_vl_8b", *ON_CHATS, "packing=pack", "compile=none")
    assert (result.status, result.attention_kernels) == ("pass", ["packed flash"])


def test_generation_answers_the_prompts(single):
    result = single.benchmark(
        "model=llama", *ON_CHATS, "compile=none", "task=generate", "generate.max_new_tokens=3"
    )
    assert (result.status, result.eager.tokens_per_step, result.eager.mfu) == ("pass", 6, None)


def with_a_leak(ranks, model, key, precision):
    """The batch's boundaries or positions are those of one sequence a row."""
    from distbench.data.examples import Examples

    def leaking(self, index, dp_rank, count, length):
        whole = {"cu_seqlens": torch.arange(count + 1).int() * length, "position_ids": torch.arange(length)}
        return batch(self, index, dp_rank, count, length) | {key: whole[key]}

    batch = Examples.batch
    with mock.patch.object(Examples, "batch", leaking):
        return run_benchmark(
            ranks, [*TINY, f"model={model}", *ON_CHATS, "packing=pack", "compile=none", precision]
        )


@pytest.mark.parametrize(
    ("model", "key", "precision"),
    [("llama", "cu_seqlens", "fp32"), ("llama", "cu_seqlens", "bf16"), ("nanogpt", "position_ids", "fp32")],
)
def test_a_leak_between_examples_fails_the_check(single, model, key, precision):
    assert single.call(with_a_leak, model, key, f"precision={precision}")[0].status == "fail_accuracy"


def test_a_sum_that_rounds_more_over_a_packed_batch_is_no_fault(pair):
    keys = ("model=gpt_oss_20b", "packing=pack", "precision=bf16", "compile=none", "accuracy=only")
    accuracy = pair.benchmark(*ON_CHATS, *keys, "seq_len=256").accuracy
    assert accuracy.status == "pass"
    assert any("on whole rows" in note for note in accuracy.notes)
