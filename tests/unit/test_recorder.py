"""distbench.record in one process: batches, bounds, folders, and the commands that read its result."""

import json
import pickle
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
import transformers
from own_jobs import batch_of, stock_model, train_step
from torch import nn

import distbench
from distbench import cli
from distbench.errors import BadInput
from distbench.recording import tape
from distbench.recording.work import Work, count, micro_batches
from distbench.results import load_result

QUIET = "wandb.mode=disabled"
IDS = torch.ones(2, 6, dtype=torch.long)


@pytest.fixture(autouse=True)
def quick_peak(monkeypatch):
    monkeypatch.setattr("distbench.measure.peak._PROBE_SECONDS", 0.02)


@dataclass
class Pair:
    input_ids: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "wanted"),
    [
        ({"labels": IDS, "input_ids": IDS}, (2, 12, 72)),
        (transformers.BatchEncoding({"input_ids": IDS, "attention_mask": IDS.tril(2)}), (2, 7, 25)),
        ({"input_ids": IDS[:1], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])}, (1, 6, 20)),
        ({"inputs_embeds": torch.ones(2, 6, 4)}, (2, 12, 72)),
        ([IDS, IDS], (2, 12, 72)),
        (({"input_ids": IDS}, IDS), (2, 12, 72)),
        (IDS, (2, 12, 72)),
        (Pair(IDS), (2, 12, 72)),
        ([{"input_ids": IDS}, {"input_ids": IDS[:1]}], (3, 18, 108)),
        ({"labels": IDS, "pixel_values": torch.ones(2, 3, 4, 4)}, (2, 0, 0)),
        ((torch.ones(2, 6), IDS[:, 0]), (2, 0, 0)),
    ],
)
def test_rows_real_tokens_and_pairs_of_any_batch(batch, wanted):
    works = [count(each) for each in micro_batches(batch)]
    assert (
        tuple(map(sum, zip(*((work.rows, *work.tokens_and_pairs()) for work in works), strict=True)))
        == wanted
    )


class Ticks(tape.Clock):
    def ms(self, start, end):
        return end - start


def test_a_long_job_keeps_a_bounded_fair_sample_and_exact_totals():
    kept, sizes = tape.Tape(Ticks(torch.device("cpu"))), []
    for step in range(200_000):
        kept.add(0, 1, 10 if step % 4 == 0 else 2, [Work(2, 8, 0)])  # every fourth step is slow
        if step in (2_000, 199_999):
            sizes.append(len(pickle.dumps(kept)))
    samples = kept.samples()
    assert tape.MOST_SAMPLES / 2 < len(samples) <= tape.MOST_SAMPLES and sizes[1] < 1.5 * sizes[0]
    assert (samples[:, 1] == 9).mean() == pytest.approx(0.25, abs=0.06)
    assert samples[:, 0].mean() == pytest.approx(100_000, rel=0.1)
    assert kept.totals[:4] == (200_000, 600_000, 200_000, 400_000)


def test_a_step_that_the_device_has_not_finished_waits_without_holding_up_the_host():
    clock = Ticks(torch.device("cpu"))
    kept, clock.has_passed = tape.Tape(clock), lambda mark: mark <= now
    for now in (0, 5, 10):
        kept.add(now, now + 1, now + 6, [Work(1, 1, 0)])
    assert kept.totals[0] == 1 and not kept.settle()
    now = 99
    assert kept.settle() and kept.samples()[:, 1:3].tolist() == [[5, 1]] * 3


def record_steps(folder, model, batches, step, *keys, **options):
    with distbench.record(model, QUIET, *keys, output_dir=folder, **options) as recorder:
        for batch in batches:
            with recorder.step(batch):
                step(batch)
    return load_result(recorder.output_dir)


def record_llama(folder, *keys, steps=5):
    model = stock_model()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = [batch_of(step, 0) for step in range(steps)]
    return record_steps(folder, model, batches, lambda batch: train_step(model, optimizer, batch), *keys)


def test_a_model_without_tokens_has_sequences_and_the_flops_of_every_call(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))

    def step(batch):
        for half in batch[0].chunk(2):
            model(half).sum().backward()
        with torch.no_grad():
            model(batch[0])

    result = record_steps(tmp_path, model, [(torch.ones(6, 8), torch.ones(6))] * 4, step, "peak_tflops=1")
    forward = 2 * 6 * (8 * 16 + 16 * 4)
    assert result.eager.flops_per_step == 3 * forward + 2 * 6 * 16 * 4
    assert result.eager.tokens_per_s is None and result.model.token_unit is None
    assert result.eager.sequences_per_s == pytest.approx(6000 / result.eager.step_ms)
    assert (result.peak.flops_per_s, result.peak.source, result.model.name) == (1e12, "given", "Sequential")


def test_the_flops_of_a_padded_encoder_and_decoder_are_unknown_and_not_guessed(tmp_path):
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=256, d_model=16, d_ff=16, d_kv=8, num_layers=1, decoder_start_token_id=0
        )
    )

    def flops(padding):
        batches = [batch_of(0, 0, padding=padding)] * 3
        result = record_steps(tmp_path / str(padding), model, batches, lambda b: model(**b).loss.backward())
        return result.eager.flops_per_step, result.notes

    assert flops(0)[0] > 0
    unknown, [note] = flops(4)
    assert unknown is None and "the model has other inputs than its tokens" in note


def test_recording_changes_neither_the_losses_nor_the_random_numbers(tmp_path):
    def run(records):
        model, losses = stock_model().train(), []
        optimizer = torch.optim.AdamW(model.parameters())
        model.model.layers[0].self_attn.attention_dropout = 0.5
        random.seed(0)

        def step(batch):
            losses.append((train_step(model, optimizer, batch), random.random()))

        batches = [batch_of(step, 0) for step in range(4)]
        record_steps(tmp_path, model, batches, step) if records else list(map(step, batches))
        return losses, model._forward_pre_hooks

    assert run(records=True) == run(records=False)


def test_a_loop_that_survives_an_exception_or_has_its_own_profiler_goes_on(tmp_path):
    model = nn.Linear(2, 2)
    with (
        torch.profiler.profile() as profiler,
        distbench.record(model, QUIET, output_dir=tmp_path) as recorder,
    ):
        for step in range(6):
            try:
                with recorder.step(torch.ones(2, 2)):
                    model(torch.ones(2, 3 if step in (0, 4) else 2))
            except RuntimeError:
                continue
    result = load_result(tmp_path)
    assert (result.status, result.recording.steps, result.eager.peak_memory_bytes) == ("unchecked", 2, None)
    assert "the job has one of its own" in result.notes[0]
    assert sum(event.name == "aten::linear" for event in profiler.events()) >= 6


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("no room"), "OOM"),
        (KeyboardInterrupt(), "killed"),
        (SystemExit(0), "unchecked"),
    ],
)
def test_the_status_follows_the_ending(tmp_path, error, status):
    with pytest.raises(type(error)), distbench.record(nn.Linear(2, 2), QUIET, output_dir=tmp_path):
        raise error
    assert load_result(tmp_path).status == status


def test_a_resumed_job_or_a_bad_folder_loses_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    short = record_llama(tmp_path / "job", steps=2)
    assert short.arms() == {} and short.notes == ["nothing was timed: 2 step(s) ran, and the first 2 warm up"]
    assert record_llama(tmp_path / "job").config["output_dir"] == str(tmp_path / "job" / "launch-2")
    assert load_result(tmp_path / "job") == short
    assert record_llama(tmp_path / "job" / "result.json" / "below").eager.tokens_per_step == 28
    assert "the result goes to" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "options", "said"),
    [
        (["parallel=fsdp"], {}, "reads parallel from the job"),
        (["runs/mine"], {}, "not KEY=VALUE"),
        ([], {"warmup": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused_before_the_training(keys, options, said):
    for make in (lambda *a, **k: distbench.record(nn.Linear(2, 2), *a, **k), distbench.TrainerCallback):
        with pytest.raises(BadInput, match=said):
            make(*keys, **options)


def test_report_compare_check_and_plan_read_a_recording(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_llama("before", "model=llama", "size=tiny")
    stored = json.loads((tmp_path / "before" / "result.json").read_text())
    stored["eager"] |= {"step_ms": 900.0, "samples_ms": [900.0] * 3}
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "result.json").write_text(json.dumps(stored))
    assert [cli.main(["compare", *sides]) for sides in (("before", "slow"), ("slow", "before"))] == [1, 0]
    assert cli.main(["report", "before", "--out", "report"]) == 0
    assert "a recording of your own job" in (tmp_path / "report" / "report.html").read_text()
    for accuracy, code in (("pass", 1), ("unchecked", 0)):
        (tmp_path / "expected.csv").write_text(f"name,accuracy\nllama,{accuracy}\n")
        assert cli.main(["check", "before", "--expected", "expected.csv"]) == code
    assert cli.main(["check", "before", "--expected", "new.csv", "--update"]) == 0
    assert cli.main(["check", "before", "--expected", "new.csv"]) == 0
    capsys.readouterr()
    assert cli.main(["plan", "--from", "before", "hardware=h100", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["config"]
    assert (planned["batch_size"], planned["seq_len"], planned["parallel"]["name"]) == (2, 16, "none")


def test_the_public_names_load_torch_only_when_they_are_used():
    program = (
        "import sys, distbench;"
        "print('torch' in sys.modules, 'record' in dir(distbench), hasattr(distbench, 'x'));"
        "sys.modules['accelerate'] = None; distbench.parallelize, distbench.record;"
        "print('torch' in sys.modules, 'transformers' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True)
        == "False True False\nTrue False\n"
    )
