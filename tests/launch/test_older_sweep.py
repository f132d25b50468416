"""A sweep of the first release beside one that runs now."""

import json

from launches import DISTBENCH, Launch
from older_sweep import SWEEP_V1_KEYS, copy_sweep_v1

from distbench.cli import main


def test_it_resumes_with_nothing_to_run_and_compares_with_a_new_one(tmp_path, capsys):
    old = copy_sweep_v1(tmp_path)
    resumed = Launch(tmp_path, *DISTBENCH, "sweep", *SWEEP_V1_KEYS, f"output_dir={old}").finish()
    assert (resumed.code, "resuming: 0 of 2 point(s) left to run" in resumed.output) == (0, True)
    new = Launch(tmp_path, *DISTBENCH, "sweep", *SWEEP_V1_KEYS, "output_dir=new").finish()
    assert new.code == 0, new.output

    main(["compare", str(old), str(tmp_path / "new"), "--json", "--across", "devices,threads"])
    pairs = json.loads(capsys.readouterr().out)["pairs"]
    assert sorted(pair["name"] for pair in pairs) == ["toy parallel=ddp", "toy parallel=fsdp"]
    for pair in pairs:
        verdicts = pair["verdicts"]
        assert pair["config_differences"] == {}
        assert [verdicts[aspect] for aspect in ("memory", "graph_breaks", "accuracy")] == ["unchanged"] * 3
        assert verdicts["speed"] not in (None, "not comparable")  # which way depends on the machine
