"""What every command promises of `parse`."""

import importlib
import os
import sys
from contextlib import redirect_stdout

import pytest
from made_results import make_result, save

from distbench.cli import COMMANDS, main
from distbench.errors import BadInput

LINES = {
    "run": "model=toy repeats=2 output_dir=out --config-dir=.",
    "sweep": "model=toy seed=1,2 output_dir=out --retry --config-dir=.",
    "submit": "model=toy nodes=1,2 setup=absent.sh output_dir=out --sbatch=--nice --config-dir=.",
    "plan": "model=toy world_size=8 hardware=h100 --config-dir=.",
    "probe": "nodes=2 gpus_per_node=8 name=ours output_dir=out --sbatch=--nice",
    "tune": "model=toy nodes=2 gpus_per_node=8 hardware=h100 output_dir=out --config-dir=.",
    "export": "model=toy world_size=8 hardware=h100 --to python --config-dir=.",
    "models": "--json",
    "check": "absent --expected new.csv --update",
    "compare": "absent too --across model --noise 2",
    "report": "absent --out out",
    "log": "absent --project mine --again",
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


def test_a_closed_pipe_keeps_the_exit_code_and_a_full_disk_is_named(tmp_path, capsys):
    base, new = (save(tmp_path / s, make_result(status=s)) for s in ("pass", "OOM"))
    for line, code in (("--help", 0), (f"compare {base} {new}", 1), (f"compare {base} {new} --json", 1)):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as closed, redirect_stdout(closed):
            assert main(line.split()) == code
        assert capsys.readouterr().err == ""
    with open("/dev/full", "w") as full, redirect_stdout(full):
        assert main(["compare", str(base), str(base), "--json"]) == 2
    assert capsys.readouterr().err == "distbench: cannot write to standard output: No space left on device\n"
