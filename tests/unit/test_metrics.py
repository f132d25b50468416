"""What is sent to wandb, without its client."""

import sys

from made_results import make_result, save
from reporting import sweep_of_many_keys

from distbench.cli import main
from distbench.views import metrics
from distbench.views.dashboard import swept_keys


def test_a_wrong_run_counts_against_accuracy_and_stays_out_of_the_charted_figures():
    wrong, good = (metrics.summary(make_result(status=status)) for status in ("fail_accuracy", "pass"))
    assert (wrong["accuracy/passed"], wrong["speedup"], good["good/speedup"]) == (0, 1.25, 1.25)
    assert [key for key in wrong if key.startswith("good/")] == []


def test_generation_logs_its_latencies():
    result = make_result()
    result.compiled.ttft_ms, result.compiled.token_latency_ms = 12.0, {"p50": 3.0, "p99": 9.0}
    logged = {
        key: value for key, value in metrics.summary(result).items() if "ttft" in key or "latency" in key
    }
    assert logged == {
        "compiled/ttft_ms": 12,
        "compiled/token_latency_p50_ms": 3,
        "compiled/token_latency_p99_ms": 9,
    }


def test_the_axes_are_the_swept_keys(tmp_path):
    assert set(swept_keys([save(tmp_path, *sweep_of_many_keys())])) == {
        "model.name",
        "model.config.width",
        "parallel.name",
        "compile.scope",
        "world_size",
        "environment.versions.torch",
    }


def test_a_mistyped_axis_and_a_missing_extra_are_explained(monkeypatch, capsys):
    assert main(["dashboard", "--keys", "parallel,batchsize"]) == 2
    assert "Did you mean batch_size?" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    assert main(["dashboard"]) == 2
    assert "pip install '.[dashboard]'" in capsys.readouterr().err
