"""The hub: one commit a job, no wait for what is cached, and no weights for a check."""

import json
import time
from dataclasses import replace

import pytest
import torch
from comparing import comparer, edited, finding, steady
from hub_mock import NAME, HubMock, use_hub
from hub_models import TEXT, add_tokenizer, checkpoint, hub
from planning import H100
from ranks_pool import TINY, cpu_ranks, run_benchmark
from safetensors.torch import load_file, save_file

from distbench.config.compose import load_config
from distbench.errors import BadInput
from distbench.models import repository
from distbench.plan.estimate import prepare_for
from distbench.workload.prepare import fetch_model, pin_revision, prepare

RUN = (*TINY, *hub(NAME, "model.pretrained=true", f"data={TEXT}"), "batch_size=1")
QUICK = ("task=infer", "compile=none", "steps=1", "accuracy=false")
SHORT_S = 0.3


@pytest.fixture
def mock(tmp_path):
    """Its main branch holds a Llama in several files, with a tokenizer."""
    with HubMock(tmp_path / "home") as server:
        checkpoint(tmp_path / "model", save={"max_shard_size": "10KB"})
        add_tokenizer(tmp_path / "model")
        server.publish(tmp_path / "model")
        undos = []
        server.restart = lambda patience_s=None: undos.append(use_hub(server.url, server.home, patience_s))
        server.restart()
        yield server
        for undo in reversed(undos):
            undo()
        repository.link_to.cache_clear()


def run(ranks, url, homes, overrides, patience_s=None):
    undo = use_hub(url, homes[ranks.rank % len(homes)], patience_s)
    try:
        return run_benchmark(replace(ranks, local_size=ranks.world_size // len(homes)), overrides)
    except BadInput as refusal:
        return str(refusal)
    finally:
        undo()
        repository.link_to.cache_clear()


def weights_in(names):
    return sorted(name for name in names if name.endswith((".safetensors", ".bin")))


def test_a_job_asks_once_and_takes_all_from_that_commit(pair, mock, tmp_path):
    old = mock.refs["v1"] = mock.refs["main"]
    checkpoint(tmp_path / "new", num_hidden_layers=1)
    add_tokenizer(tmp_path / "new")
    new = mock.publish(tmp_path / "new")

    tagged = pair.call(run, mock.url, [mock.home], [*RUN, *QUICK, "model.revision=v1"])[0]
    assert (tagged.model.revision, tagged.config["model"]["revision"]) == (old, "v1")
    assert tagged.sharding.unit_classes["LlamaDecoderLayer"] == 2
    assert {path for path in mock.requests if old not in path} == {f"/{NAME}/resolve/v1/config.json"}
    shards = weights_in(mock.commits[old])
    assert weights_in(mock.sent) == shards and len(shards) > 2
    # For its header, its size and its content, and by rank 0 alone.
    assert [mock.requests.count(f"/{NAME}/resolve/{old}/{name}") for name in shards] == [3] * len(shards)

    latest = pair.call(run, mock.url, [mock.home], [*RUN, *QUICK])[0]
    assert (latest.model.revision, latest.config["model"]["revision"]) == (new, None)
    changed = {key for key, digest in tagged.digests.items() if digest != latest.digests[key]}
    assert changed == {"hub_config", "weights"}

    mock.requests.clear()
    pinned = pair.call(run, mock.url, [mock.home], [*RUN, *QUICK, f"model.revision={old}"])[0]
    assert (mock.requests, pinned.digests, pinned.quality) == ([], tagged.digests, tagged.quality)


def test_each_host_fills_a_cache_of_its_own(pair, mock, tmp_path):
    result = pair.call(run, mock.url, [tmp_path / "a", tmp_path / "b"], [*RUN, *QUICK])[0]
    assert weights_in(mock.sent) == sorted(2 * weights_in(mock.commits[result.model.revision]))


@pytest.mark.parametrize("task", [(), ("task=generate", "generate.max_new_tokens=2")])
def test_a_silent_hub_is_asked_once_for_a_model_that_the_login_node_fetched(pair, mock, task):
    keys = [*RUN, *QUICK, "data=synthetic" if task else f"data={TEXT}", *task]
    fetch_model(load_config(keys))
    for marker in mock.home.glob("hub/*/.no_exist/*/*"):  # `hf download` leaves none
        marker.unlink()
    mock.silent, mock.requests = True, []
    result = pair.call(run, mock.url, [mock.home], keys, SHORT_S)[0]
    assert (result.status, result.model.revision, len(mock.requests)) == ("unchecked", mock.refs["main"], 1)
    assert "unreadable" not in result.digests.values()
    assert bool(result.quality.sample) == bool(task)


def test_the_wait_for_a_silent_hub_is_short(mock):
    fetch_model(load_config(RUN))
    mock.silent = True
    mock.restart(SHORT_S)
    started = time.monotonic()
    config = pin_revision(load_config(RUN), cpu_ranks(1))
    assert SHORT_S <= time.monotonic() - started < SHORT_S + 1  # the client's own timeout is longer
    assert config.model.revision == mock.refs["main"]
    assert pin_revision(config, cpu_ranks(2)) is config


@pytest.mark.parametrize("cached", [None, "model.pretrained=false", "data=synthetic"])
def test_what_the_cache_lacks_fails_on_all_ranks_with_advice(pair, mock, cached):
    if cached:
        fetch_model(load_config([*RUN, cached]))
    mock.silent, mock.requests = True, []
    first, second = pair.call(run, mock.url, [mock.home], [*RUN, *QUICK], SHORT_S)
    assert first == second
    assert f"On a login node with the same HF_HOME, run `hf download {NAME}" in first
    assert len(mock.requests) == (2 if cached else 1)


def test_checks_and_plans_download_no_weights_and_still_refuse(mock, tmp_path):
    prepare_for(load_config([*RUN, "device=auto"]), H100, 2)
    assert prepare(load_config(RUN), cpu_ranks(2)).facts.revision == mock.refs["main"]
    with pytest.raises(BadInput, match=r"no weights for model\.layers\.2"):
        prepare(load_config([*RUN, "model.config.num_hidden_layers=3"]), cpu_ranks(2))

    state = checkpoint(tmp_path / "fp8").state_dict()
    path = tmp_path / "fp8" / "model.safetensors"
    save_file({key: value.to(torch.float8_e4m3fn) for key, value in load_file(path).items()}, path)
    mock.publish(path.parent, "fp8")
    with pytest.raises(BadInput, match="as F8_E4M3"):
        fetch_model(load_config([*RUN, "model.revision=fp8", "data=synthetic"]))

    path.unlink()
    torch.save(state, path.with_name("pytorch_model.bin"))
    mock.publish(path.parent, "bin")
    prepare(load_config([*RUN, "model.revision=bin", "data=synthetic"]), cpu_ranks(2))
    assert weights_in(mock.sent) == []


def test_a_gated_model_says_to_log_in_unless_it_is_cached(mock):
    mock.gated = True
    with pytest.raises(BadInput, match=f"{NAME} is gated.*`hf auth login`"):
        prepare(load_config(RUN), cpu_ranks(1))
    for mock.gated in (False, True):
        mock.restart()
        fetch_model(load_config(RUN))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.revision=v9", "model.revision=v9 is no branch, tag or commit of team/model"),
        (f"model.revision={'0' * 40}", "is no branch, tag or commit"),
        ("model.hub=team/other", "if the model is private, log in"),
        ("model.hub=a/b/c", "neither a folder nor an id"),
        ("model.hub=. model.revision=v1", "needs a model.hub that is an id"),
    ],
)
def test_bad_names(mock, overrides, message):
    with pytest.raises(BadInput, match=message):
        prepare(load_config([*RUN, *overrides.split()]), cpu_ranks(1))


OWN_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM
from .version import VERSION
class OwnConfig(LlamaConfig):
    model_type = "own_llama"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.version = VERSION
"""


def test_a_models_own_code_is_that_of_the_commit_and_runs_from_the_cache(mock, tmp_path):
    folder = tmp_path / "model"
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(stored | {"model_type": "own_llama", "auto_map": auto_map})
    )
    (folder / "own.py").write_text(OWN_MODEL)
    for version, ref in enumerate(("v0", "main")):
        (folder / "version.py").write_text(f"VERSION = {version}")
        commit = mock.publish(folder, ref)
    config = load_config([*RUN, "model.trust_remote_code=true", "model.revision=v0"])
    fetch_model(config)
    assert not any(commit in path or "/main/" in path for path in mock.requests)
    mock.silent, mock.requests = True, []
    mock.restart(SHORT_S)
    assert prepare(config, cpu_ranks(1)).blueprint.construct().version == 0
    assert len(mock.requests) == 1


def test_commits_compare_by_their_digests(tmp_path, capsys):
    def at(commit, weights="w", revision=None):
        results = steady(keys={"model.hub": NAME, "model.revision": revision}, digests={"weights": weights})
        return edited(results, model__revision=commit)

    compare, older = comparer(tmp_path, capsys), at(None)
    for result in older:
        del result.config["model"]["revision"]
    assert compare(older, at("a" * 40))[0] == 0
    code, [pair] = compare(at("a" * 40), at("b" * 40))
    assert (code, finding(pair, "commit")["new"]) == (0, "bbbbbbb")
    assert compare(at("a" * 40), at("b" * 40, "v"))[0] == 3
    tagged = at("a" * 40, "w", "v1"), at("b" * 40, "v", "v2")
    assert (compare(*tagged)[0], compare(*tagged, "--across", "model.revision")[0]) == (3, 0)
