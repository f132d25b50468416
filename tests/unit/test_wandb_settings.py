"""What wandb would reject after a run is refused before it."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_points import points_of
from made_results import make_result, save

from distbench.cli import main
from distbench.config.compose import load_config
from distbench.config.wandb_settings import check_label, resolve_mode


@pytest.mark.parametrize(
    ("keys", "variables", "message"),
    [
        ("wandb.project=team/bench", {}, "cannot have '/' in it; give the team as the entity"),
        (
            f"wandb.tags=[a,{'b' * 65}]",
            {},
            "wandb.tags: a tag of wandb has 1 to 64 characters, and this has 65",
        ),
        (f"wandb.group={'g' * 129}", {}, "1 to 128 characters"),
        ("wandb.project=fine", {"WANDB_PROJECT": "a:b"}, "WANDB_PROJECT=a:b"),
        ("", {"WANDB_TAGS": "a,b,"}, "WANDB_TAGS: a tag of wandb has 1 to 64 characters, and this has 0"),
        ("", {"WANDB_JOB_TYPE": "j" * 65}, "WANDB_JOB_TYPE"),
        ("", {"WANDB_RUN_ID": "a/b"}, "WANDB_RUN_ID=a/b"),
        ("", {"WANDB_API_KEY": "0123456789abcdef\r"}, "WANDB_API_KEY begins or ends with white space"),
        ("", {"WANDB_MODE": "ofline"}, "Did you mean offline?"),
        ("", {"WANDB_INIT_TIMEOUT": "soon"}, "wandb rejects WANDB_INIT_TIMEOUT: "),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_refused_before_anything_starts_unless_wandb_is_off(
    keys, variables, message, monkeypatch, tmp_path, capsys
):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    assert main(["run", "model=toy", *keys.split(), f"output_dir={tmp_path / 'out'}"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and "0123456789abcdef" not in line
    assert os.listdir(tmp_path) == []
    assert load_config([*keys.split(), "wandb.mode=disabled"]).wandb.mode == "disabled"


def test_an_empty_variable_counts_as_not_set(monkeypatch):
    for name in ("WANDB_TAGS", "WANDB_RUN_ID", "WANDB_MODE", "WANDB_BASE_URL"):
        monkeypatch.setenv(name, "")
    assert resolve_mode(load_config().wandb.mode) == "auto"


def accepts(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception:
        return False
    return True


LABELS = st.builds(
    lambda text, length: text.rjust(length, "a"),
    st.text("a é._-=/\\#?%:;,'\"", min_size=1, max_size=2),
    st.sampled_from([1, 64, 65, 128, 129]),
)


@given(LABELS)
def test_the_rules_are_those_of_the_client(text):
    from wandb import Settings

    assert accepts(check_label, "project", text, "") == accepts(Settings.validate_project, text, None)
    assert accepts(check_label, "tag", text, "") == accepts(Settings.validate_run_tags, [text])
    if text == text.strip() and len(text) <= 64:
        assert accepts(check_label, "run id", text, "") == accepts(Settings.validate_run_id, text, None)


@pytest.mark.parametrize("stored", ["disabled", "offline"])
def test_the_mode_that_wandbs_own_command_stored_counts_last(stored, tmp_path, monkeypatch):
    from wandb import Settings

    monkeypatch.chdir(tmp_path)
    files = Settings(root_dir=tmp_path).read_system_settings()  # as `wandb disabled` does
    files.set("mode", stored)
    files.save()
    assert (resolve_mode("auto"), resolve_mode("online")) == (stored, "online")
    monkeypatch.setenv("WANDB_MODE", "online")
    assert resolve_mode("auto") == "auto"


def test_the_points_of_a_sweep_do_not_share_a_run_id(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "only-one")
    points_of(tmp_path, "seed=1,2")
    assert "WANDB_RUN_ID" not in os.environ


@pytest.mark.parametrize(
    ("keys", "variables", "message"),
    [({"wandb.project": "team/bench"}, {}, "--project"), ({}, {"WANDB_MODE": "disabled"}, "wandb enabled")],
)
def test_log_refuses_before_it_sends_anything(keys, variables, message, tmp_path, monkeypatch, capsys):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    save(tmp_path, make_result(), make_result(keys=keys))
    assert main(["log", str(tmp_path), "--offline"] if keys else ["log", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.rglob("wandb")) == []
