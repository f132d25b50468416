"""Which examples fill which rows, how much of a file is read, and what is refused."""

import codecs
import os
from types import SimpleNamespace

import pytest
import torch
from chat_files import CHATS, PLAIN_TEMPLATE, chat, make_tokenizer, write
from comparing import comparer, edited, finding, steady
from hub_models import TEXT, TEXT_MODEL, saved
from planning import plan
from ranks_pool import cpu_ranks

from distbench.config.compose import load_config
from distbench.data import examples
from distbench.data.batches import find_batches
from distbench.errors import BadInput
from distbench.results.record import DataFacts
from distbench.workload.decoding import example_prompts
from distbench.workload.digests import find_digests
from distbench.workload.prepare import prepare

MODULE = SimpleNamespace(config=SimpleNamespace(vocab_size=256), named_modules=list)
PAIRS = [("ab", "c"), ("d", "ef"), ("g", "hijklmnopq"), ("rstuvwxyz", "a"), ("b", "c")]


def batches_of(path, keys="", dp_size=1, dp_rank=0):
    config = load_config(["model=llama", "size=tiny", "seq_len=8", f"data={path}", *keys.split()])
    return find_batches(config, "causal_lm", MODULE, dp_size, dp_rank)


def shown(rows):
    return [bytes(row).decode().replace("\0", "_").replace("\n", "$") for row in rows.clamp(min=0).tolist()]


@pytest.fixture
def pairs(tmp_path):
    return write(tmp_path / "a.jsonl", ({"prompt": p, "completion": c} for p, c in PAIRS))


@pytest.mark.parametrize(
    ("packing", "tokens", "labels"),
    [
        ("auto", "abc$____ def$____ ghijklmn bc$_____", "__c$____ _ef$____ _hijklmn _c$_____"),
        ("pack", "abc$def$ ghijklmn bc$_____ abc$def$", "__c$_ef$ _hijklmn _c$_____ __c$_ef$"),
        ("stream", "abc$def$ ghijklmn opq$rstu vwxyza$b", "__c$_ef$ _hijklmn opq$____ _____a$_"),
    ],
)
def test_the_rows_follow_the_file_however_a_step_is_split(pairs, packing, tokens, labels):
    batch = batches_of(pairs, f"packing={packing} batch_size=4").make(0, 0)
    assert (shown(batch["input_ids"]), shown(batch["labels"])) == (tokens.split(), labels.split())
    split = batches_of(pairs, f"packing={packing} batch_size=1 grad_accum=2", dp_size=2)
    assert [shown(split.make(i, rank)["input_ids"])[0] for i in (0, 1) for rank in (0, 1)] == tokens.split()


def test_packed_rows_have_boundaries_of_one_shape_and_their_counts(pairs):
    batches = batches_of(pairs, "packing=pack")
    first, second = batches.make(0, 0), batches.make(1, 0)
    assert first["cu_seqlens"].tolist() == [0, 4, 8, 16, 16, 16, 16]
    assert second["cu_seqlens"].tolist() == [0, 3, 8, 12, 16, 16, 16]
    assert second["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 0, 1, 2, 3]]
    assert examples.take_rows(second, 1, 2)["cu_seqlens"].tolist() == [0, 4, 8]
    shares = pytest.approx(5 / 24), pytest.approx(14 / 19)
    assert batches.facts == DataFacts("prompt_completion", "pack", 5, 1, 1, None, *shares)
    assert "the examples start again if a run uses them up: the 4 in use fill 3 row(s)" in batches.notes


def test_a_twin_that_is_too_short_for_every_prompt_still_has_labels(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "abcde", "completion": "f"}])
    assert shown(batches_of(path).make(0, 0, 1, 4)["labels"]) == ["__f$"]


def test_text_records_are_a_stream_unless_asked(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "abc", **chat("x", "y")}, {"text": ""}, {"text": "de"}] * 9)
    stream, packed = batches_of(path), batches_of(path, "packing=pack")
    assert (shown(stream.make(0, 0)["input_ids"]), stream.examples) == (["abc$de$a", "bc$de$ab"], None)
    assert shown(packed.make(0, 0)["labels"]) == ["_bc$_e$_"] * 2
    assert any('is read by its "text" field' in note for note in stream.notes)


def test_generation_continues_from_before_the_first_answer(pairs):
    prompts = example_prompts(batches_of(pairs).make(0, 0), has_answers=True, pad=0)
    assert shown(prompts["input_ids"]) == ["______ab", "_______d"]
    assert prompts["attention_mask"].sum(1).tolist() == [2, 1]


def test_a_byte_order_mark_crlf_and_blank_lines_change_neither_batch_nor_digest(tmp_path):
    other = tmp_path / "a.jsonl"
    other.write_bytes(codecs.BOM_UTF8 + b"\r\n" + CHATS.read_bytes().replace(b"\n", b"\r\n \r\n").rstrip())
    clean, saved_so = (batches_of(path, "seq_len=256 packing=pack batch_size=30") for path in (CHATS, other))
    torch.testing.assert_close(clean.make(0, 0), saved_so.make(0, 0))
    assert find_digests(load_config([f"data={CHATS}"])) == find_digests(load_config([f"data={other}"]))


def test_a_bad_line_is_refused_if_the_run_needs_it_and_else_noted(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 100)
    path.write_text(f"\n{path.read_text()}{{broken\n")
    assert any("beyond what this run needs" in n and "line 102" in n for n in batches_of(path).notes)
    with pytest.raises(BadInput, match="line 102 is not JSON"):
        batches_of(path, "steps=100")


def test_a_huge_file_is_read_only_as_far_as_needed(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 1000)
    os.truncate(path, 2**36)  # sparse
    assert batches_of(path).facts.examples == 256


def test_a_plan_reads_one_step_and_leaves_out_the_row_at_which_it_stopped(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "bc"}] * 9000)
    config = load_config(["model=llama", "batch_size=1", "seq_len=1001", "packing=pack", f"data={path}"])
    facts = find_batches(config, "causal_lm", MODULE, 2, planned=True).facts
    assert (facts.examples, facts.padding_share) == (751, pytest.approx(1 / 1001))


def test_many_ranks_take_different_examples_and_each_reads_only_its_groups(tmp_path):
    path = write(tmp_path / "a.jsonl", ({"prompt": "n", "completion": str(n)} for n in range(2000)))
    by_rank = [batches_of(path, "batch_size=1", 30, rank) for rank in range(30)]
    taken = [shown(own.make(0, rank)["labels"])[0].strip("_$") for rank, own in enumerate(by_rank)]
    assert taken == [str(n) for n in range(30)]
    assert {(own.examples.groups, own.facts.examples) for own in by_rank} == {(4, 256)}


@pytest.mark.parametrize(
    ("limit", "value"), [("MOST_EXAMPLES", 10), ("MAX_TOKENS", 30), ("MOST_CHARACTERS", 335)]
)
def test_past_a_limit_the_examples_start_again(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(examples, limit, value)
    batches = batches_of(write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 100))
    assert "the examples start again if a run uses them up: the 10 in use fill 10 row(s)" in batches.notes


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model=llama packing=pack", "needs examples, and synthetic data has none"),
        (f"model=llama packing=pad data={TEXT}", "needs examples, and plain text has none"),
        ("model=llama CHATS seq_len=16", "has an answer within 16 tokens, and the shortest prompt needs 33"),
        ("model=llama CHATS packing=pack task=generate", "cannot pack; use packing=pad"),
        ("model=t5 CHATS", "for causal language models, and this is a seq2seq_lm"),
        ("model=roberta CHATS packing=pack", "for causal language models, and this is a masked_lm"),
        ("model=qwen3_5_27b CHATS packing=pack", "conv1d is a Conv1d, which carries state .* packing=pad"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(BadInput, match=message):
        prepare(load_config(["size=tiny", *keys.replace("CHATS", f"data={CHATS}").split()]), cpu_ranks(1))


def test_chats_without_any_answer_are_refused(tmp_path):
    with pytest.raises(BadInput, match=r"none of the 1,000 example.* has an answer of the assistant"):
        batches_of(write(tmp_path / "a.jsonl", [chat("Hello?")] * 2000))


def test_a_plan_counts_real_tokens_and_no_mask():
    keys = f"model=llama size=tiny seq_len=2048 batch_size=1 data={CHATS}"
    padded, packed = plan(keys), plan(f"{keys} packing=pack")
    for each in (padded, packed):
        tokens = each.eager.tokens_per_s * each.eager.step_ms / 1000
        assert tokens == pytest.approx(8 * 2048 * (1 - each.data.padding_share), rel=0.01)
    assert padded.data.padding_share > 0.9 > 0.2 > packed.data.padding_share
    assert abs(packed.peak_memory_bytes - padded.peak_memory_bytes) < 2048**2 / 4


def test_the_digests_tell_another_answer_template_or_split_into_records(tmp_path):
    def digests(records, *keys, template=PLAIN_TEMPLATE):
        make_tokenizer(template).save_pretrained(tmp_path)
        data = write(tmp_path / "a.jsonl", records)
        return find_digests(load_config([*saved(tmp_path, "llama", **TEXT_MODEL), f"data={data}", *keys]))

    def changed(first, second):
        return {name for name in first | second if first.get(name) != second.get(name)}

    base = digests([chat("a", "b")])
    assert changed(base, digests([chat("a", "b")], "packing=pack")) == set()
    assert changed(base, digests([chat("a", "c")])) == {"data"}
    assert changed(base, digests([chat("a", "b")], template=f"x{PLAIN_TEMPLATE}")) == {"chat_template"}
    whole, parted = [{"text": "a\nb"}], [{"text": "a"}, {"text": "b"}]
    assert changed(digests(whole), digests(parted)) == set()
    assert changed(digests(whole, "packing=pad"), digests(parted, "packing=pad")) == {"examples"}


def test_compare_goes_by_the_step_for_the_same_examples_and_by_tokens_across_packing(tmp_path, capsys):
    def timed(tokens, packing="pad"):
        results = edited(steady(keys={"packing": packing}), data=DataFacts("messages", packing, 100))
        return edited(results, eager__tokens_per_step=tokens, eager__tokens_per_s=10 * tokens)

    compare = comparer(tmp_path, capsys)
    code, [pair] = compare(timed(900), timed(600))  # as when min_seconds added shorter examples
    assert (code, finding(pair, "eager median step")["verdict"]) == (0, "unchanged")
    _, [pair] = compare(timed(900, "pack"), timed(600), "--across", "packing")
    assert finding(pair, "eager throughput")["verdict"] == "regressed"
