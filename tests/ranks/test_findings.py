"""Each finding on a run in which its cause was planted, and none on a healthy one."""

import inspect
import re
import socket
from pathlib import Path
from unittest import mock

import custom_models
import pytest
from ranks_pool import TINY, custom, run_benchmark

from distbench.config.compose import load_config
from distbench.measure import diagnosis, profile
from distbench.results.record import STEP_PARTS
from distbench.views.table import print_result

QUICK = ("compile=none", "accuracy=false", "steps=1", "diagnose=true")


def planted(name):
    return (*custom("Net"), f"model.build=slow_models.{name}", *QUICK)


def found(result):
    """The findings by cause. Every key that they suggest must be one that this run would take."""
    for finding in result.findings:
        for key in re.findall(r"\b[a-z_.]+=\w+", finding.remedy):
            load_config([*result.arguments, key])
    return {finding.cause: finding for finding in result.findings}


def test_a_healthy_run_has_no_finding(pair):
    result = pair.benchmark(*planted("healthy"))
    assert (result.findings, result.notes) == ([], [])
    assert result.eager.profile is None
    assert [path.name for path in Path(result.config["output_dir"]).iterdir()] == ["result.json"]


def test_a_straggler_is_named_and_its_peers_wait_is_not_called_communication(pair, capsys):
    result = pair.benchmark(*planted("straggling"))
    [(cause, finding)] = found(result).items()
    assert cause == "straggler" and finding.evidence.startswith(f"rank 1 on {socket.gethostname()} holds")
    slow, typical = (float(ms.replace(",", "")) for ms in re.findall(r"([\d,.]+) ms", finding.evidence))
    assert slow > 400 and 100 < typical < slow - 150
    print_result(result)
    assert re.search(r"finding +rank 1 on", capsys.readouterr().out)


def test_exposed_communication(pair):
    finding = found(pair.benchmark(*planted("on_a_slow_link"), "task=infer"))["exposed_communication"]
    assert int(re.search(r"(\d+)% of a traced eager step", finding.evidence)[1]) >= 25
    assert finding.remedy == "if memory allows, try parallel=none or batch_size=4"


def test_an_optimizer_that_dominates(single):
    findings = found(single.benchmark(*planted("wide"), "parallel=none"))
    assert findings.keys() - {"small_step"} == {"optimizer"}
    assert int(re.search(r"(\d+)%", findings["optimizer"].evidence)[1]) >= 30
    assert "recipe=tuned" in findings["optimizer"].remedy and "grad_accum=4" in findings["optimizer"].remedy


def test_a_step_that_is_too_small(single):
    result = single.benchmark(*custom("Net"), *QUICK, "steps=9", "task=infer", "parallel=none")
    [(cause, finding)] = found(result).items()
    assert (cause, finding.remedy) == ("small_step", "try batch_size=8")
    assert f"a step of {result.eager.step_ms:.1f} ms" in finding.evidence


def test_a_graph_break_is_shown_with_the_users_line(single):
    result = single.benchmark(*custom("with_graph_break"), *QUICK, "compile=eager", "task=infer")
    lines, first = inspect.getsourcelines(custom_models.with_graph_break)
    [line] = [number for number, text in enumerate(lines, first) if "_dynamo.graph_break()" in text]
    assert list(result.compile.graph_break_lines) == [f"{custom_models.__file__}:{line}"]
    assert f"{custom_models.__file__}:{line} (Call to" in found(result)["graph_breaks"].evidence


@pytest.mark.parametrize("keys", [(), ("parallel=ddp", "precision=fp16", "recipe=tuned")])
def test_tracing_changes_neither_the_model_nor_the_check(pair, keys):
    run = (*planted("with_dropout_and_statistics"), "accuracy=true", "compile=eager", *keys)
    traced, plain = (pair.benchmark(*run, f"diagnose={on}") for on in ("true", "false"))
    assert traced.status == "pass"
    assert (traced.quality, traced.accuracy) == (plain.quality, plain.accuracy)


def with_patch(ranks, overrides, patch):
    full_disk = mock.Mock(side_effect=OSError(28, "No space left on device")) if ranks.rank else None
    patches = {
        "large": mock.patch.object(diagnosis, "MOST_TRACED_CALLS", 11),
        "full": mock.patch.object(profile, "read_events", full_disk or profile.read_events),
    }
    with patches[patch]:
        return run_benchmark(ranks, [*TINY, *custom("Net"), *QUICK, "accuracy=true", *overrides])


@pytest.mark.parametrize(
    ("keys", "patch", "reason"),
    [
        (["grad_accum=1"], "large", None),
        (["grad_accum=2"], "large", "a trace of this step would be large"),
        (["grad_accum=2", "profile=true"], "large", None),
        ([], "full", "a trace could not be read: OSError: [Errno 28] No space left on device"),
    ],
)
def test_a_run_without_a_trace_says_so_and_keeps_its_verdict(pair, keys, patch, reason):
    result = pair.call(with_patch, keys, patch)[0]
    assert result.status == "pass"
    reasons = [note.partition("since ")[2].partition(";")[0] for note in result.notes]
    assert reasons == ([reason] if reason else [])


def test_the_parts_of_a_profile_add_up_and_follow_the_work(pair):
    slow = pair.benchmark(*custom("slow_on_rank_1"), *QUICK, "profile=true", "diagnose=false").eager.profile
    busy = pair.benchmark(*planted("healthy"), "profile=true").eager.profile
    llama = pair.benchmark(*QUICK, "profile=true", "diagnose=false").eager.profile
    for step in (slow, busy, llama):
        assert list(step.parts_ms) == list(STEP_PARTS)
        assert sum(step.parts_ms.values()) == pytest.approx(step.step_ms)
        assert step.parts_ms["communication"] == step.exposed_communication_ms
    assert slow.parts_ms["idle"] > 250 and busy.parts_ms["products"] > 300
    assert busy.parts_ms["attention"] == 0 and min(llama.parts_ms.values()) > 0
