"""The command that runs a setup again."""

import re
import shlex
from collections.abc import Collection

from distbench.common.secrets import REDACTED
from distbench.results.setups import Setup, show

# They belong to the finished launch: its folder would be refused, and its sweep would gain a stranger.
_OF_THE_LAUNCH = ("output_dir", "wandb.group", "wandb.name")
_CONFIG_OPTIONS = ("--config-", "-cd", "-cn")


def rerun_command(setup: Setup, varying: Collection[str]) -> str:
    """`varying` has the keys that tell the report's setups apart. Its variables are set in the command."""
    result = (setup.good or setup.results)[0]
    if result.recording:
        return "# a recording of your own job"
    chosen = {key: setup.settings.get(key) for key in result.chosen}  # `auto` might choose anew
    left_out = {*_OF_THE_LAUNCH, *chosen}
    words = [word for word in result.arguments if word.lstrip("+-").partition("=")[0] not in left_out]
    words += [f"{key}={show(value)}" for key, value in chosen.items()]
    if any(word.startswith(_CONFIG_OPTIONS) for word in words):
        words.append("output_dir=null")  # the user's own files may name the finished folder
    return " ".join([*_variables(setup, varying), shlex.join([*_launcher(setup), *words])])


def _launcher(setup: Setup) -> list[str]:
    ranks, nodes = (setup.settings.get(key) for key in ("world_size", "nodes"))
    if not isinstance(ranks, int):
        return ["distbench", "run"]
    nodes = nodes if isinstance(nodes, int) and nodes > 1 else 1
    slurm = (setup.good or setup.results)[0].environment.get("slurm")
    slurm = slurm if isinstance(slurm, dict) else {}
    if nodes == 1 and "job_id" not in slurm:
        return ["distbench", "run", f"nproc={ranks}"]
    each = ranks // nodes
    on_cpus = setup.settings.get("device") == "cpu"
    booking = ["gpus_per_node=0", f"nproc={each}"] if on_cpus else [f"gpus_per_node={each}"]
    partition = [f"partition={slurm['job_partition']}"] if slurm.get("job_partition") else []
    return ["distbench", "submit", f"nodes={nodes}", *booking, *partition]


def _variables(setup: Setup, varying: Collection[str]) -> list[str]:
    values = {
        key.removeprefix("variables."): value
        for key, value in setup.environment.items()
        if key in varying and re.fullmatch(r"variables\.[A-Z_]\w*", key, re.ASCII)
    }
    # A sweep shares the cores among its largest nproc, which a run alone would not do.
    if setup.settings.get("device") == "cpu" and (threads := setup.environment.get("threads")):
        values["OMP_NUM_THREADS"] = threads
    return [f"{name}={shlex.quote(str(value))}" for name, value in values.items()]


def rerun_remark(setup: Setup, command: str) -> str:
    """What the reader has to add to the command."""
    said = []
    if setup.results[0].recording:
        return "To run it again, start that job as you did."
    if REDACTED in command:
        said.append(f"Put the secret back in place of {REDACTED}.")
    if setup.settings.get("nodes") is None and setup.settings.get("world_size") != 1:
        said.append("Its number of nodes was not recorded. For several, use distbench submit.")
    return " ".join(said)
