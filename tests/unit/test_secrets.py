"""Redaction removes secrets, and never a label."""

import json
from dataclasses import asdict
from unittest import mock

import pytest
from made_results import make_result

from distbench.common.secrets import REDACTED, redact
from distbench.guard.job import Job
from distbench.guard.publish import publish
from distbench.results.record import Sharding
from distbench.results.store import as_json, without_secrets

RANDOM = "9f8a7b6c5d4e3f2a1b0c"


@pytest.mark.parametrize("name", ["MODEL_KEY", "RUN_KEY", "JOB_TOKEN", "DB_PASSWORD", "WANDB_API_KEY"])
@pytest.mark.parametrize("label", ["llama3_8b", "inductor", "fail_accuracy", "full", "nightly", "gelu_new"])
def test_a_variable_that_equals_a_label_changes_nothing(monkeypatch, name, label):
    keys = {"output_dir": "out/nightly/1", "model.config.activation": "gelu_new"}
    result = make_result("llama3_8b", status="fail_accuracy", keys=keys)
    result.notes = [f"it is {label}"]
    monkeypatch.setenv(name, label)
    assert as_json(result) == asdict(result)
    assert redact(f"[1/2] model={label}") == f"[1/2] model={label}"


def test_names_of_runs_and_places_stay(monkeypatch, tmp_path):
    variables = {"EXPERIMENT_KEY": RANDOM, "RUN_TOKEN": "nightly-42", "APP_CREDENTIALS": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    folder = f"{tmp_path}/{RANDOM}/model.config.password=_redacted_,seed=1_0a1b"
    result = make_result(keys={"output_dir": folder, "wandb.group": "nightly-42"})
    result.sharding = Sharding("fsdp", 2, 3, 10, unit_classes={"SecretBlock": 3})
    assert without_secrets(result) == result


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pad_token", "<pad>"),
        ("eos_token", "end"),
        ("think_token", "<|think|>"),
        ("eos_token_id", 128009),
        ("max_session_tokens", 4096),
        ("num_key_value_heads", 8),
        ("tokenizer", "meta-llama/Llama-3.1-8B"),
        ("token_pooling", "mean"),
        ("text_key", "content"),
        ("feature_key", "layer3.conv2"),
        ("revision", RANDOM * 2),
        ("use_auth_token", True),
        ("password_file", "/run/db"),
        ("forward_pass", "fused"),
    ],
)
def test_a_model_s_settings_stay(key, value):
    result = make_result(keys={f"model.config.{key}": value})
    assert as_json(result) == asdict(result)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("github_token", "abc123"),
        ("acme_token", "abc123"),
        ("wandb_key", "abc123"),
        ("acme_key", RANDOM),
        ("password", "pw1"),
        ("password", 987654),
        ("dbPassword", "two words, & more"),
        ("aws_secret_access_key", "a/b+c"),
        ("credentials.login", "hunter2"),
        ("headers.Authorization", "Basic dXNlcg=="),
        ("headers.X-Api-Key", "abc123"),
    ],
)
def test_a_secret_setting_is_nowhere_in_the_result(key, value):
    result = make_result(status="fail_to_run", keys={f"model.config.{key}": value}, message=f"no: {value}.")
    result.notes = [f"tried {value!r}"]
    stored = as_json(result)
    assert str(value) not in json.dumps(stored)
    assert stored["arguments"] == ["model=toy", f"model.config.{key}={REDACTED}"]
    assert stored["error"]["message"] == f"no: {REDACTED}."
    assert redact(stored) == stored


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("401 with Authorization: Bearer {} sent", "abc.DEF-123"),
        ("bearer {} was refused", "abcdef"),
        ("{{'Authorization': 'Basic {}', 'Accept': 'json'}}", "dXNlcg=="),
        ('{{"api_key": "{}", "n": 1}}', "a b"),
        ("GET https://example.org/a?x=1&token={}&y=2", "abc"),
        ("at https://{}@example.org/a", "me:p@ss"),
        ("connect(user='me', password='{}')", "pw"),
        ('    password = "{}"', "pw"),
        ("login --password {} --quiet", "pw"),
        ("bad key {} given", "ghp_" + "a1" * 18),
    ],
)
def test_a_secret_leaves_a_message_and_the_rest_stays(text, secret):
    assert redact(text.format(secret)).replace("Basic ", "") == text.format(REDACTED).replace("Basic ", "")


def test_a_variable_s_secret_leaves_even_the_labels(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", RANDOM)
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    keys = {"data": f"x{RANDOM}.txt", "wandb.tags": ["hunter2", "nightly"], "model.config.login": "hunter2"}
    stored = as_json(make_result(keys=keys))
    assert stored["config"]["wandb"]["tags"] == [REDACTED, "nightly"]
    assert RANDOM not in json.dumps(stored) and "hunter2" not in json.dumps(stored)


def test_a_rank_removes_its_config_s_secrets_before_it_cuts_a_message(tmp_path):
    job = Job(make_result(keys={"model.config.acme_token": RANDOM}), tmp_path, rank=1)
    _, failure = job.explain(ValueError(f"{'x' * 1975} {RANDOM}"))
    assert failure.message.endswith(f"x {REDACTED}")
    assert RANDOM not in failure.traceback


def test_the_table_has_no_secret_when_no_disk_takes_the_result(tmp_path, capsys):
    result = make_result(status="fail_to_run", message="401 for Bearer abc123")
    with mock.patch("distbench.guard.publish._store", return_value=None):
        assert publish(tmp_path, result) == 1
    assert f"401 for Bearer {REDACTED}" in capsys.readouterr().out
