"""`distbench tune`: its search, its choice of runs, and the command."""

import itertools
import json
import math
import random
import shlex
from types import SimpleNamespace

import pytest
from launches import DISTBENCH, Launch, run_together, selected
from made_results import MIB, make_result

from distbench import cli
from distbench.config.compose import load_config
from distbench.search.advice import from_trials
from distbench.search.search import Candidate, Search
from distbench.search.space import find_axes
from distbench.search.trials import run_trials

TOY = ("model=toy", "model.wrap=auto", "parallel.reshard_after_forward=true", "wandb.mode=disabled")


def tune(folder, *keys):
    launch = Launch(folder, *DISTBENCH, "tune", "--json", *TOY, *keys).finish()
    launch.advice = json.loads(launch.output[launch.output.index("{\n") :])
    return launch


def measured(folder):
    keys = ("device=cpu", "nproc=2", "compile=none", "global_batch_size=8", "max_runs=3", "output_dir=out")
    keys += ("checkpointing=none", "recipe=stock")
    return tune(folder, *keys), tune(folder, *keys)


def planned(folder):
    keys = ("batch_size=64,4096,65536", "checkpointing=none", "recipe=stock", "memory_limit=8GiB")
    return tune(folder, "hardware=h100", "world_size=16", *keys)


def too_large(folder):
    keys = ("model.config.width=1024", "checkpointing=none", "recipe=stock", "batch_size=1", "parallel=fsdp")
    return tune(folder, "hardware=h100", "world_size=2", "memory_limit=130MiB", *keys)


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    scenarios = {scenario.__name__: scenario for scenario in (measured, planned, too_large)}
    return run_together(selected(scenarios, request), tmp_path_factory.mktemp("tune"), at_once=2)


@pytest.mark.parametrize("name", ["measured"])
def test_winner_is_measured_checked_and_can_be_pasted(outcome, name):
    launch, again = outcome(name)
    advice = launch.advice
    assert (launch.code, advice["measured"], advice["accuracy"]) == (0, True, "pass")
    assert [entry["launches"] for entry in advice["ranking"]] == [2, 1]
    words = shlex.split(advice["command"])
    config = load_config(words[3:])
    assert words[:3] == ["distbench", "run", "nproc=2"]
    assert (2 * config.batch_size * config.grad_accum, config.accuracy, config.output_dir) == (8, True, None)
    assert len(list(launch.folder.glob("out/*/result.json"))) == 3
    assert (again.advice, again.output.count("measured earlier"), launch.left) == (advice, 3, [])


@pytest.mark.parametrize("name", ["planned"])
def test_absent_cluster_is_ranked_by_the_plan_and_says_so(outcome, name):
    launch = outcome(name)
    advice = launch.advice
    assert (launch.code, advice["measured"], advice["accuracy"]) == (0, False, "unchecked")
    assert advice["command"].startswith("distbench submit nodes=2 gpus_per_node=8 ")
    assert "nothing was measured" in advice["notes"][0]
    assert {entry["settings"]["parallel"] for entry in advice["ranking"]} == {"fsdp", "hsdp"}
    assert [entry["settings"]["batch_size"] for entry in advice["ranking"]] == ["4096", "4096", "64", "64"]
    assert not (launch.folder / "outputs").exists()


@pytest.mark.parametrize("name", ["too_large"])
def test_when_nothing_fits_it_says_what_would(outcome, name):
    launch = outcome(name)
    assert (launch.code, launch.advice["command"]) == (1, None)
    changes = [text.partition("=")[0] for text in launch.advice["would_fit"]]
    assert {"world_size", "parallel.cpu_offload"} <= set(changes)
    assert "seq_len" not in changes  # the weights are what is too large


def test_axes_cover_the_shapes_of_hsdp_and_keep_the_global_batch():
    batches, strategies, *others = find_axes(load_config([]), {}, 64, 8, global_batch=384)
    assert [(each["batch_size"], each["grad_accum"]) for each in batches] == [
        ("1", "6"),
        ("2", "3"),
        ("3", "2"),
        ("6", "1"),
    ]
    assert [each.get("parallel.replicate") for each in strategies] == [None, "2", "4", "8"]
    searched = {key for axis in others for each in axis for key in each}
    assert searched == {"checkpointing", "parallel.reshard_after_forward", "recipe", "model.wrap"}


def made_plan(batch, step_ms, memory, limit=math.inf):
    config = {"batch_size": batch, "grad_accum": 1}
    return SimpleNamespace(config=config, step_ms=step_ms, peak_memory_bytes=memory, fits=memory <= limit)


def climb(seed):
    """The share of the best speed that the search finds, and the share of the space that it plans."""
    generator = random.Random(seed)
    axes = [[{"batch": 2**power} for power in range(8)], *([{k: v} for v in range(3)] for k in "abcd")]
    # Each setting trades time for memory.
    costs = {(key, value): generator.uniform(1, 1.3) for key in "abcd" for value in range(3)}

    def plan_of(settings):
        cost, batch = math.prod(costs[key, settings[key]] for key in "abcd"), settings["batch"]
        return made_plan(batch, cost * (batch + 4), batch / cost**2, limit=10)

    search = Search(axes, plan_of)
    found = search.run()[0]
    every = [
        Candidate({}, plan_of({k: v for s in row for k, v in s.items()})) for row in itertools.product(*axes)
    ]
    assert found.plan.fits
    return found.rate / max(each.rate for each in every if each.plan.fits), len(search.seen) / search.size


def test_climbing_a_large_space_nearly_always_comes_near_its_best():
    speeds, efforts = zip(*map(climb, range(100)), strict=True)
    assert sum(speed > 0.95 for speed in speeds) >= 95
    assert max(efforts) < 0.25


def advise(truths, budget_s=1000, most_runs=10, memory_limit=None):
    """Plans rank the candidates in the order given. Each truth is the keywords of its results."""
    candidates = [Candidate({"n": str(n)}, made_plan(1, 100 + n, 0)) for n in range(len(truths))]

    def result_of(candidate, checked):
        truth = dict(truths[int(candidate.settings["n"])])
        when_checked = truth.pop("checked", "pass")
        result = make_result(**{"status": when_checked if checked else "unchecked"} | truth)
        result.seconds = 10
        return result

    trials = run_trials(
        candidates, lambda runs: [result_of(*run) for run in runs], budget_s, most_runs, 1, memory_limit
    )
    advice = from_trials(trials, ["distbench"], memory_limit, "out")
    return advice.command, {entry.settings["n"]: entry.verdict for entry in advice.ranking}


def test_verdicts():
    truths = [
        {"status": "OOM"},
        {"compiled_ms": 50, "checked": "fail_accuracy"},
        {"compiled_ms": 40, "memory": 2000 * MIB},
        {"compiled_ms": 82},
        {"compiled_ms": 80},
        {"compiled_ms": 120},
    ]
    command, verdicts = advise(truths, memory_limit=1500 * MIB)
    assert command == "distbench n=4"
    wanted = ["OOM", "fail_accuracy", "over the limit", "tied", "winner", "slower"]
    assert [verdicts[str(n)] for n in range(6)] == wanted


def test_no_winner_without_a_passed_check():
    assert advise([{"checked": "fail_accuracy"}]) == (None, {"0": "fail_accuracy"})


@pytest.mark.parametrize(
    ("limit", "tried"), [({"budget_s": 45}, 3), ({"most_runs": 3}, 2), ({"budget_s": 1}, 1)]
)
def test_limits_leave_room_for_the_check(limit, tried):
    assert len(advise(8 * [{}], **limit)[1]) == tried


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("memory_limit=much", "much"),
        ("budget=soon", "soon"),
        ("max_runs=1", "max_runs"),
        ("hardware=h100", "needs world_size"),
        ("hardware=h100 world_size=8 global_batch_size=12", "cannot be split evenly"),
        ("global_batch_size=8 grad_accum=2", "drop one"),
        ("device=cpu world_size=512", "add hardware=NAME"),
        ("partition=gpu", "needs nodes=N"),
        ("accuracy=false", "drop that key"),
    ],
)
def test_refusal(capsys, keys, message):
    assert cli.main(["tune", "model=toy", *keys.split()]) == 2
    assert message in capsys.readouterr().err
