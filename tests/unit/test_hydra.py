"""Each of Hydra's habits works or is refused by name, and only the YAML that is used is read."""

import time
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from made_points import NO_FILES, grid_of, points_of

from distbench.commands.arguments import read_arguments
from distbench.config.compose import load_config, load_group
from distbench.errors import BadInput
from distbench.jobs.points import compose_points

EXTENDS = "defaults: [config, _self_]\n"
LLAMA = "defaults: [llama, _self_]\n"


@pytest.fixture
def load(tmp_path):
    """Writes the files, and composes from `night` if it is one of them."""

    def compose(line="", files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.yaml").write_text(text)
        return load_config(line.split(), str(tmp_path), "night" if "night" in (files or {}) else "config")

    return compose


def test_an_interpolation_sees_the_value_that_the_run_uses(monkeypatch):
    monkeypatch.setenv("TEAM", "blue")
    name = "wandb.name=${model.name}-${batch_size}x${seq_len}-${steps}-${oc.env:TEAM}-${.mode}"
    config = load_config(
        ["model=toy", "size=tiny", name, "grad_accum=${batch_size}", "seed=${model.seq_len}"]
    )
    assert (config.wandb.name, config.grad_accum, config.seed) == ("toy-2x16-6-blue-auto", 2, 16)
    assert load_config(["wandb.name=${now:%Y}"]).wandb.name.isdigit()
    assert load_config([r"wandb.name=\${output_dir}"]).wandb.name == "${output_dir}"


@pytest.mark.parametrize("defaults", ["[config, _self_]", "[_self_, config]", "[config]"])
def test_a_primary_file_wins_over_tiny_and_run_and_loses_to_the_command_line(load, defaults):
    night = (
        f"defaults: {defaults}\nsteps: 9\ngenerate: {{max_new_tokens: 5}}\nmodel: {{config: {{d_ff: 48}}}}"
    )
    config = load("model=hf_T5_generate size=tiny", {"night": night})
    assert (config.task, config.steps, config.generate.max_new_tokens) == ("generate", 9, 5)
    assert (config.model.config["d_ff"], config.model.config["d_model"]) == (48, 64)
    assert (
        load("model=hf_T5_generate generate.max_new_tokens=3", {"night": night}).generate.max_new_tokens == 3
    )


def test_a_task_in_a_primary_file_drops_the_models_own_with_its_settings(load):
    config = load("model=hf_T5_generate", {"night": f"{EXTENDS}task: train"})
    assert (config.task, config.generate.max_new_tokens) == ("train", 32)


def test_a_choice_on_the_command_line_wins_over_a_name_in_a_file(load):
    files = {"night": f"{EXTENDS}parallel: {{name: hsdp}}"}
    assert [load(line, files).parallel.name for line in ("", "parallel=ddp")] == ["hsdp", "ddp"]


def test_groups_of_ones_own(load):
    files = {
        "experiment/long": "# @package _global_\ndefaults: [{override /model: t5}]\nsteps: 99\nsize: tiny",
        "wandb/team": "project: ours",
        "model/global": "# @package _global_\ndefaults: [/model/toy@model]\nwarmup: 4",
    }
    config = load("+experiment=long +wandb=team wandb={group:a}", files)
    assert (config.model.name, config.steps, config.model.config["d_model"]) == ("t5", 99, 64)
    assert (config.wandb.project, config.wandb.group, config.wandb.mode) == ("ours", "a", "auto")
    config = load("model=global")
    assert (config.model.name, config.warmup) == ("toy", 4)


def test_a_missing_value_must_be_given(load):
    files = {"night": f"{EXTENDS}data: ???"}
    assert load("data=book.txt", files).data == "book.txt"
    with pytest.raises(BadInput, match="give data=VALUE"):
        load("", files)


def test_files_that_are_not_used_are_not_read(load, tmp_path):
    unused = dict.fromkeys(("compose", "data/x", "model/other", "hardware/other", "model/t5"), "a: [\n\t")
    assert load("data=book.txt model=mine", unused | {"model/mine": LLAMA}).data == "book.txt"
    assert load_group("hardware", "h100", str(tmp_path)) == load_group("hardware", "h100")


def test_a_heading_with_nothing_below_it_changes_nothing(load):
    files = {"model/mine": f"{LLAMA}run:\nconfig:\n", "night": f"{EXTENDS}wandb:\n  # project: a\nmodel:\n"}
    config, llama = load("model=mine", files), load_config()
    assert (config.task, config.model.config, config.wandb) == ("train", llama.model.config, llama.wandb)


ALIASES = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '0'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("line", "files", "message"),
    [
        ("", {"night": f"{EXTENDS}hydra:\n  run: {{dir: out}}"}, "night.yaml has `hydra:`"),
        ("", {"night": "defaults: [config, {override hydra/launcher: joblib}]"}, "hydra/launcher"),
        ("", {"night": f"{EXTENDS}parallel: ddp"}, "write `- override parallel: ddp`"),
        ("", {"night": "defaults: [config, {model: t5}]"}, "use 'override model: t5'"),
        ("", {"night": "defaults: config"}, "must be a list"),
        ("", {"night": "steps: 3"}, "chooses no model"),
        ("", {"night": ""}, "chooses no model"),
        ("", {"night": "defaults: [night]"}, "night.yaml lead back to it"),
        ("model=a", {"model/a": "defaults: [b]", "model/b": "defaults: [a]"}, "lead back to it"),
        ("model=a", {"model/a": f"{LLAMA}run: generate"}, "`run` of model=a must hold keys"),
        ("model=a size=tiny", {"model/a": f"{LLAMA}tiny: [1]"}, "`tiny` of model=a must hold keys"),
        ("model=a size=tiny", {"model/a": f"{LLAMA}tiny:"}, "no tiny variant"),
        ("model=a", {"model/a": f"{LLAMA}_target_: a.b"}, "unknown key 'model._target_'"),
        ("model=a", {"model/a": f"{LLAMA}config: !!python/name:os.sep"}, "a.yaml line 2"),
        ("model=a", {"model/a": "a: " + "[" * 30 + "]" * 30}, "limit of 20 levels"),
        ("model=a", {"model/a": "a: " + "{b: " * 5000 + "}" * 5000}, "limit of 20 levels"),
        ("model=a", {"model/a": "a: &a [*a]"}, "limit of 20 levels"),
        ("model=a", {"model/a": ALIASES}, "limit of 100,000 values"),
        ("model.config.a=" + "[" * 5000 + "]" * 5000, {}, "limit of 20 levels"),
        ("model.config" + ".a" * 5000 + "=1", {}, "limit of 20 levels"),
        ("experiment=a", {"experiment/a": ""}, "use +experiment=a"),
        ("+experiment=b", {"experiment/a": ""}, "unknown experiment 'b'"),
        ("hydra.run.dir=out", {}, "hydra.run.dir: distbench takes no settings of Hydra"),
        ("hydra/launcher=submitit_slurm", {}, "distbench submit"),
        ("~model.wrap", {}, "~model.wrap cannot delete"),
        ("model@twin=t5", {}, "model@twin"),
        ("wandb.name=${output_dir}", {}, "wandb.name: ${output_dir} is null"),
        ("wandb.name=a-${.group}", {}, "set wandb.group"),
        ("output_dir=out/${model}", {}, "as in ${model.name}"),
        ("output_dir=${hydra:runtime.cwd}", {}, "${hydra:...} is not available"),
        ("output_dir=${oc.env:NO_SUCH_VARIABLE}", {}, "NO_SUCH_VARIABLE"),
        ("seed=${steps} steps=${seed}", {}, "nterpolation"),
        ("model.config.a=${model}", {}, "nterpolation"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_refused_in_one_line_within_seconds(load, line, files, message):
    start = time.process_time()
    with pytest.raises(BadInput) as refusal:
        load(line, files)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 600
    assert time.process_time() - start < 5


KEYS = st.sampled_from(
    ["defaults", "model", "run", "tiny", "config", "task", "size", "steps", "batch_size", "wandb"]
)
WORDS = st.sampled_from(
    ["config", "llama", "_self_", "tiny", "???", "${model}", "${steps}", "${", None, 3, True]
)
TREES = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2)
)
FILES = st.dictionaries(KEYS, TREES, max_size=2)


@settings(max_examples=25)
@given(FILES, FILES)
def test_any_file_gives_a_config_or_a_refusal(tmp_path_factory, night, mine):
    folder = tmp_path_factory.mktemp("conf")
    (folder / "model").mkdir()
    (folder / "night.yaml").write_text(yaml.safe_dump({"defaults": ["config", "_self_"]} | night))
    (folder / "model" / "mine.yaml").write_text(yaml.safe_dump({"defaults": ["llama", "_self_"]} | mine))
    with suppress(BadInput):
        assert load_config(["model=mine"], str(folder), "night").steps in (3, 6)


@pytest.mark.parametrize(
    ("option", "advice"),
    [("-m", "distbench sweep"), ("--config-path=conf", "--config-dir"), ("--info", "--cfg job")],
)
def test_hydras_options_are_refused_with_what_replaces_them(option, advice):
    with pytest.raises(BadInput, match=f"Hydra's {option} does not work here; use .*{advice}"):
        read_arguments(["model=toy", option])


def test_the_flags_of_a_wandb_agent_are_keys():
    flags = ["--steps=3", "--profile=True", "--wandb.tags=['a', 'b']", "--batch_size=None", "--parallel=ddp"]
    config = read_arguments(["model=toy", "steps=9", *flags, "--model={'config': {'width': 8}}", "seed=4"])
    assert (config.steps, config.profile, config.wandb.tags, config.batch_size) == (3, True, ["a", "b"], 8)
    assert (config.parallel.name, config.model.config["width"], config.seed) == ("ddp", 8, 4)
    with pytest.raises(BadInput, match="Did you mean steps"):
        read_arguments(["--stepz=3"])


@pytest.mark.parametrize(("key", "values"), [("task", "train,infer"), ("model", "t5,hf_T5_generate")])
def test_a_sweep_over_tasks_may_set_a_learning_rate(key, values):
    points = compose_points(grid_of(f"{key}={values}", "learning_rate=0.01"), NO_FILES)
    assert [point.label for point in points] == [f"{key}={value}" for value in values.split(",")]
    assert [load_config(point.arguments).learning_rate for point in points] == [0.01, 0.01]


def test_such_a_sweep_keeps_the_folders_of_the_first_release(tmp_path):
    points = points_of(tmp_path, "task=train,infer", "learning_rate=0.01", "nproc=2")
    assert [point.folder.name for point in points] == ["task=train_d84cefb18c", "task=infer_5af1dccd46"]
    [alone] = points_of(tmp_path, "task=infer", "learning_rate=0.01", "nproc=2", "allow_unused_keys=true")
    assert alone.folder.name[-10:] == points[1].folder.name[-10:]
    with pytest.raises(BadInput, match="learning_rate needs task=train"):
        points_of(tmp_path, "task=infer,generate", "learning_rate=0.01")
