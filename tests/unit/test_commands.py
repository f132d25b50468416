"""What every command promises of `parse`."""

import importlib
import os
import sys

import pytest

from distbench.cli import COMMANDS
from distbench.errors import BadInput

LINES = {
    "run": "model=toy repeats=2 output_dir=out --config-dir=.",
    "sweep": "model=toy seed=1,2 output_dir=out --retry --config-dir=.",
    "submit": "model=toy nodes=1,2 setup=absent.sh output_dir=out --sbatch=--nice --config-dir=.",
    "plan": "model=toy world_size=8 hardware=h100 --config-dir=.",
    "tune": "model=toy nodes=2 gpus_per_node=8 hardware=h100 output_dir=out --config-dir=.",
    "models": "--json",
    "check": "absent --expected new.csv --update",
    "compare": "absent too --across model --noise 2",
    "report": "absent --out out",
    "dashboard": "absent --project mine",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_parsing_changes_nothing_and_refuses_an_unknown_option(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parse = importlib.import_module(f"distbench.commands.{name}").parse
    before = list(sys.path), dict(os.environ)
    parse(LINES[name].split())
    assert (sys.path, dict(os.environ), os.listdir()) == (*before, [])
    with pytest.raises(BadInput, match=r"unrecognized arguments: --nonsense; see .*--help"):
        parse([*LINES[name].split(), "--nonsense"])
