"""What tables, reports and gates say of fine-tuning runs."""

import json
from dataclasses import replace
from pathlib import Path

from made_results import make_result, save

from distbench.cli import main
from distbench.results.health import diverging_loss
from distbench.results.launches import Launch
from distbench.results.record import DataFacts, Quality
from distbench.views.report.contents import gather_contents
from distbench.views.report.effects import find_effects
from distbench.views.report.standings import EMULATED
from distbench.views.table import describe_run


def contents_of(*results):
    return gather_contents([Launch(Path(), result) for result in results])


def test_a_title_says_what_trains():
    config = make_result(keys={"lora.rank": 16}).config
    assert "5,000 parameters of which 200 train (LoRA of rank 16): train" in describe_run(config, 5000, 200)
    del config["lora"]  # as an older release stored it
    assert "5,000 parameters of which 200 train: train" in describe_run(config, 5000, 200)
    assert "5,000 parameters: train" in describe_run(config, 5000, 5000)


def test_lora_never_beats_full_training_in_a_report():
    contents = contents_of(make_result(), make_result(keys={"lora.rank": 16}, eager_ms=50, compiled_ms=40))
    assert [len(contest.entries) for contest in contents.contests] == [2, 2]
    assert [effect.remark for effect in find_effects(contents)] == ["the work differs"]


def test_compare_judges_lora_against_full_training_only_when_told(tmp_path):
    base = save(tmp_path / "base", make_result())
    new = save(tmp_path / "new", make_result(keys={"lora.rank": 16}))
    assert main(["compare", str(base), str(new), "--noise", "0.1"]) != 0
    assert main(["compare", str(base), str(new), "--noise", "0.1", "--across", "lora"]) == 0


def test_a_result_from_before_these_keys_is_of_the_same_workload(tmp_path):
    base, new = save(tmp_path / "base", make_result()), save(tmp_path / "new", make_result(eager_ms=100.5))
    [path] = base.rglob("result.json")
    stored = json.loads(path.read_text())
    for key in ("lora", "max_grad_norm", "packing", "attention"):
        del stored["config"][key]
    del stored["config"]["model"]["freeze"]
    path.write_text(json.dumps(stored))
    assert main(["compare", str(base), str(new), "--noise", "0.1"]) == 0
    assert main(["report", str(base), str(new), "--out", str(tmp_path / "report")]) == 0
    assert "2 runs of 1 setup" in (tmp_path / "report" / "report.md").read_text()


def test_the_speed_of_float8_on_a_cpu_is_never_shown_without_a_warning():
    for device, warned in (("cpu", True), ("cuda", False)):
        results = (make_result(keys={"precision": name, "device": device}) for name in ("bf16", "fp8"))
        contents = contents_of(*results)
        [contest], [effect] = contents.contests, find_effects(contents)
        marked = {entry.setup.settings["precision"] for entry in contest.entries if EMULATED in entry.how}
        assert (marked, effect.remark) == (({"fp8"}, EMULATED) if warned else (set(), ""))


def test_harder_examples_are_no_divergence():
    result = make_result()
    result.eager.losses, result.quality = [0.74, 2.3, 2.6], Quality(1.05, 0.52)
    assert diverging_loss(result) == "the loss of the eager steps rose from 0.74 to 2.6"
    result.data = DataFacts("messages", "pack", examples=42)
    assert diverging_loss(result) is None
    assert "from 1.05 to 3" in diverging_loss(replace(result, quality=Quality(1.05, 3.0)))
