"""From the keys and options of `submit` and `tune` to what a job books, and the variables that it gets."""

import argparse
import os
import re
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from distbench.config.command_line import Parser, Settings
from distbench.config.grid import whole_number
from distbench.errors import BadInput
from distbench.jobs.points import MAX_PROCESSES_A_NODE, Point

_PASSED_ON = ("partition", "account", "time", "qos", "constraint", "reservation", "mem", "job_name")
SLURM_KEYS = (
    *_PASSED_ON,
    *("gpus_per_node", "cpus_per_node", "setup", "max_parallel", "rank_prefix", "rank_python"),
)
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")


@dataclass(frozen=True)
class Slurm:
    """What a command line asks of SLURM."""

    keys: Settings  # those of SLURM_KEYS
    options: list[str]  # of --sbatch
    srun_options: list[str] = field(default_factory=list)

    @property
    def given(self) -> argparse.Namespace:
        """The options of --sbatch that bear on ours."""
        parser = Parser("submit", "", see="--sbatch", add_help=False)
        parser.add_argument("--mem", "--mem-per-cpu", "--mem-per-gpu")
        parser.add_argument("--gpus-per-node", "--gpus-per-task")  # a job has one task on each node
        parser.add_argument("--gpus", "-G")
        parser.add_argument("--gres", default="")
        parser.add_argument("--exclusive", nargs="?", const="all")
        parser.add_argument("--export")
        parser.add_argument("--clusters", "--cluster", "-M", default=os.environ.get("SBATCH_CLUSTERS"))
        return parser.parse_known_args(self.options)[0]

    @property
    def gpus_in_options(self) -> int:
        given = self.given
        return count_gpus(given.gpus_per_node) if given.gpus_per_node else gpus_in_gres(given.gres)

    @property
    def gpus(self) -> int | None:
        """On each node. None if the command line does not say."""
        keyed = count_gpus(self.keys["gpus_per_node"]) if "gpus_per_node" in self.keys else None
        booked = self.gpus_in_options
        if keyed and booked and keyed != booked:
            raise BadInput(
                f"gpus_per_node={keyed}, but --sbatch books {booked} GPU(s) a node; drop one of them"
            )
        if keyed == 0 and not booked and self.given.gpus:
            raise BadInput("--sbatch=--gpus does not say how many GPUs each node has; use gpus_per_node")
        return booked or keyed

    def as_options(self) -> list[str]:
        return [
            *(f"--sbatch={each}" for each in self.options),
            *(f"--srun={each}" for each in self.srun_options),
        ]


def add_slurm_options(parser: Parser) -> None:
    parser.add_list("--sbatch", "OPTION", "an option of sbatch, as in --sbatch=--nice")
    parser.add_list("--srun", "OPTION", "an option of srun, such as those of pyxis")


def count_gpus(text: str) -> int:
    """Reads `4`, or `h100:4` with a type."""
    typed = re.fullmatch(r"[\w.+-]+:(\d+)", text)
    if not (typed or text.isdecimal()):
        raise BadInput(f"gpus_per_node={text}: it must be a number, or a type and a number as in h100:4")
    return whole_number("gpus_per_node", typed[1] if typed else text, 0, MAX_PROCESSES_A_NODE)


def gpus_in_gres(text: str) -> int:
    """The GPUs in a list of SLURM's generic resources, such as `gpu:a100:2,scratch:1` or `gres/gpu=2`."""
    found = (
        re.fullmatch(r"(?:gres[:/])?gpu(?::[^:=]+)??(?:[:=](\d{1,9}))?", each) for each in text.split(",")
    )
    return sum(int(gpu[1] or 1) for gpu in found if gpu)


def on_booked_device(point: Point, gpus: int) -> Point:
    """Makes device=auto mean what was booked."""
    if point.config.device != "auto":
        return point
    if gpus:
        # The config keeps `auto`, since the folders of earlier sweeps are named after it.
        return replace(point, arguments=[*point.arguments, "device=cuda"])
    # Unless the cluster confines devices, it would otherwise take another job's GPU.
    return replace(
        point, config=replace(point.config, device="cpu"), arguments=[*point.arguments, "device=cpu"]
    )


def sbatch_options(request: Slurm, gpus: int) -> list[str]:
    keys, given = request.keys, request.given
    passed = [key for key in _PASSED_ON if key in keys and (key, keys[key]) != ("mem", "default")]
    options = [f"--{key.replace('_', '-')}={keys[key]}" for key in passed]
    if gpus and not request.gpus_in_options:
        options.append(f"--gpus-per-node={keys.get('gpus_per_node', gpus)}")
    if "cpus_per_node" in keys:
        options.append(f"--cpus-per-task={whole_number('cpus_per_node', keys['cpus_per_node'])}")
    else:
        # A neighbour's job would be in the figures, and SLURM's default is one core for all the ranks.
        options.append("--exclusive")
    has_memory = "mem" in keys or given.mem or any(map(os.environ.get, _MEMORY_VARIABLES))
    if ("--exclusive" in options or given.exclusive == "all") and not has_memory:
        options.append("--mem=0")  # all of it; --exclusive alone gets the cluster's default
    return [*options, *request.options, *_export(request)]


def _export(request: Slurm) -> list[str]:
    """The option that lets our variables through, whatever SBATCH_EXPORT or the user's own option says."""
    own = request.given.export
    if own is None:
        return ["--export=ALL"] if "SBATCH_EXPORT" in os.environ else []
    names = [name for name in own.split(",") if name.upper() not in ("NONE", "NIL")]
    return (
        [] if "ALL" in map(str.upper, names) else [f"--export={','.join([*names, *job_variables(request)])}"]
    )


def job_variables(request: Slurm) -> dict[str, str]:
    keys = request.keys
    variables = {"DISTBENCH_PYTHON": os.environ.get("DISTBENCH_PYTHON") or sys.executable}
    if "setup" in keys:
        setup = Path(keys["setup"]).expanduser().absolute()
        if not os.path.isfile(setup):
            raise BadInput(f"setup={keys['setup']} is not a file; put the commands in one, and name that")
        if b"\r\n" in setup.read_bytes():
            raise BadInput(f"{setup} has Windows line ends, which a shell misreads; convert it with dos2unix")
        variables["DISTBENCH_SETUP"] = str(setup)
    optional = {
        "DISTBENCH_SRUN_OPTIONS": shlex.join(request.srun_options),
        "DISTBENCH_RANK_PREFIX": shlex.join(split_words("rank_prefix", keys.get("rank_prefix", ""))),
        "DISTBENCH_RANK_PYTHON": keys.get("rank_python", ""),
    }
    return variables | {name: value for name, value in optional.items() if value}


def split_words(name: str, text: str) -> list[str]:
    """Splits at spaces outside quotes, as a shell does, and expands nothing."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput(f"{name} cannot be split into words: {str(error).lower()}") from None
