"""The `distbench` command. Each subcommand is the module of its name in distbench/commands."""

import importlib
import sys
from collections.abc import Sequence

from distbench import __version__
from distbench.common.console import complain, guarding_stdout
from distbench.config.examples import examples_of
from distbench.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_GOOD, BadInput, unknown

# Modules are imported on demand, so that the commands that need no torch start at once.
COMMANDS = {
    "run": "start and supervise one benchmark, with a process for each GPU",
    "sweep": "run a grid of benchmarks, or resume one",
    "submit": "send a run or a sweep to SLURM",
    "plan": "estimate memory, speed and cost before any GPU is booked",
    "probe": "measure this machine or a cluster for plan, and name what is slow",
    "tune": "find the fastest configuration that fits",
    "export": "print settings for accelerate, the Trainer or a script of your own",
    "models": "list the catalogue",
    "check": "hold results against an expected file",
    "compare": "judge one set of results against another",
    "report": "write an HTML page, Markdown and CSV files",
    "log": "send stored results to wandb",
    "dashboard": "create the comparison workspace in wandb",
}


def _usage() -> str:
    listed = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: distbench COMMAND [--help] ...\n\ncommands:\n{listed}\n\n"
        "One benchmark: torchrun [--nproc-per-node N] -m distbench KEY=VALUE ...\n"
        "Its keys:      python -m distbench --help\n\n"
        + examples_of("plan", "run", "sweep", "report", most=1)
    )


def _run(name: str, arguments: Sequence[str]) -> int:
    if name in ("--help", "-h", "--version"):
        print(f"distbench {__version__}" if name == "--version" else _usage())
        return EXIT_GOOD
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    return importlib.import_module(f"distbench.commands.{name}").main(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with guarding_stdout():
            return _run(name, rest)
    except BadInput as error:
        complain(error)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main())
