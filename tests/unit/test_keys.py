"""The table of key roles, and what it promises: the folders of older releases resume and compare."""

import json
from dataclasses import asdict, dataclass, field, make_dataclass, replace

import pytest
from made_points import points_of
from made_results import save
from older_sweep import SWEEP_V1, SWEEP_V1_KEYS, copy_sweep_v1
from paths import FIXTURES
from reporting import rows

from distbench.cli import main
from distbench.config.compose import load_config
from distbench.config.keys import KEYS, Key, Role, is_among, older_values
from distbench.config.schema import known_keys
from distbench.results import load_result
from distbench.results.setups import flatten


def stored_v1():
    return [load_result(folder) for folder in sorted(SWEEP_V1.iterdir())]


def test_every_key_added_since_the_first_release_has_an_older_value():
    keys, first = known_keys(), flatten(stored_v1()[0].config)
    groups = {key.rpartition(".")[0] for key in keys} | {"model.config"}
    added = {key for key in keys if key not in groups and key not in first}
    assert {key for key in added if not is_among(key, [*older_values(), *Role.BOOKKEEPING.keys])} == set()
    # It would be left out of digests that it has always been part of.
    assert not older_values().keys() & first.keys()
    assert json.loads(json.dumps(older_values())) == older_values()  # as a result stores them


def test_the_table_names_only_keys_that_exist():
    existing = {*known_keys(), "nproc", "nodes", "repeats", "world_size"}
    assert {key for key in KEYS if key not in existing and not key.startswith("model.config.")} == set()
    assert {row.needs for row in KEYS.values()} <= {None, *older_values()}


def test_each_model_of_the_first_release_keeps_its_folder(tmp_path):
    """If this fails, a default or a model's file has changed. An added key needs a row in config/keys.py."""
    digests = json.loads((FIXTURES / "digests_v1.json").read_text())  # as commit 7b1c5ed gave them
    points = points_of(tmp_path, f"model={','.join(digests)}", "nproc=2")
    assert {point.varied["model"]: point.folder.name[-10:] for point in points} == digests


def left_to_run(folder, capsys, *more):
    assert main(["sweep", *SWEEP_V1_KEYS, *more, f"output_dir={folder}", "--dry-run"]) == 0
    return capsys.readouterr().err


def test_a_sweep_of_the_first_release_resumes(tmp_path, capsys):
    assert left_to_run(copy_sweep_v1(tmp_path), capsys) == "0 of 2 point(s) would run\n"


def test_so_does_one_that_had_find_unused_parameters_in_its_digests(tmp_path, capsys):
    folder = copy_sweep_v1(tmp_path)
    for name in ("parallel=ddp_1cc6947459", "parallel=fsdp_e47918c09d"):  # as commit ebb89ab named them
        next(folder.glob(f"{name[:-10]}*")).rename(folder / name)
    assert left_to_run(folder, capsys) == "0 of 2 point(s) would run\n"
    others = points_of(folder, *SWEEP_V1_KEYS, "parallel.find_unused_parameters=true")
    assert not any(point.folder.exists() for point in others)


def extended(config, **values):
    """The same dataclass with more fields."""
    more = [(name, object, field(default=None)) for name in values]
    return make_dataclass("Later", more, bases=(type(config),), frozen=True)(**vars(config), **values)


@dataclass(frozen=True)
class Adapter:
    width: int | None = None
    targets: list = field(default_factory=list)


@pytest.fixture
def later_release(monkeypatch):
    """Adds a key, a key in a group, a group, and a key that a model file sets. Returns their values."""
    chosen = {"clip": None, "degree": 1, "width": None}
    for key, row in {
        "clip": Key(older=None),
        "parallel.degree": Key(older=1),
        "adapter.width": Key(older=None),
        "adapter.targets": Key(older=[]),
        "model.split": Key(older=None, needs="parallel.degree"),
    }.items():
        monkeypatch.setitem(KEYS, key, row)

    def load_later_config(*arguments):
        config = load_config(*arguments)
        model, parallel = (
            extended(config.model, split="up"),
            extended(config.parallel, degree=chosen["degree"]),
        )
        config = replace(config, model=model, parallel=parallel)
        return extended(config, clip=chosen["clip"], adapter=Adapter(chosen["width"]))

    monkeypatch.setattr("distbench.jobs.points.load_config", load_later_config)
    return chosen


def compare_with_todays_configs(tmp_path, capsys):
    """NEW has the stored figures, under the configs that the same command composes now."""
    results = stored_v1()
    for result, point in zip(results, reversed(points_of(tmp_path, *SWEEP_V1_KEYS)), strict=True):
        result.config = asdict(point.config) | {"precision": "fp32"}
    code = main(["compare", str(SWEEP_V1), str(save(tmp_path / "new", *results)), "--json"])
    pairs = json.loads(capsys.readouterr().out)["pairs"]
    return code, [(pair["verdict"], pair["config_differences"]) for pair in pairs]


def test_added_keys_neither_orphan_a_sweep_nor_keep_it_from_comparing(tmp_path, capsys, later_release):
    assert left_to_run(copy_sweep_v1(tmp_path), capsys) == "0 of 2 point(s) would run\n"
    assert compare_with_todays_configs(tmp_path, capsys) == (0, [("unchanged", {})] * 2)


@pytest.mark.parametrize("name", ["clip", "degree", "width"])
def test_an_added_key_at_another_value_is_other_work(tmp_path, capsys, later_release, name):
    later_release[name] = 2
    points = points_of(copy_sweep_v1(tmp_path), *SWEEP_V1_KEYS)
    assert not any(point.folder.exists() for point in points)
    code, pairs = compare_with_todays_configs(tmp_path, capsys)
    assert code != 0
    assert "unchanged" not in [verdict for verdict, _ in pairs]


def test_a_sweep_of_the_first_release_opens_whole_in_report_and_check(tmp_path, capsys):
    assert main(["report", str(SWEEP_V1), "--out", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("2 runs of 2 setups: 2 passed")
    speedups = {row["name"]: float(row["speedup"]) for row in rows(tmp_path / "performance.csv")}
    stored = {f"toy parallel={result.sharding.strategy}": result.speedup for result in stored_v1()}
    assert speedups == pytest.approx(stored)
    for name in ("accuracy.csv", "performance.csv"):
        assert main(["check", str(SWEEP_V1), "--expected", str(tmp_path / name)]) == 0
        assert capsys.readouterr().out.endswith("\n2 pass\n")
