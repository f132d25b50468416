"""`distbench dashboard`: saves a wandb workspace that compares the runs of a project."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distbench.common.console import CommandParser, one_line, print_lines
from distbench.common.secrets import redact
from distbench.errors import EXIT_FAILED, EXIT_GOOD, BadInput, first_line, unknown
from distbench.results.finding import find_launches
from distbench.results.setups import group_launches, varying_keys

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

DEFAULT_AXES = ("model.name", "parallel.name", "compile.name", "precision", "batch_size", "world_size")
_MOST_AXES = 12
_MOST_RUNS = 1000  # wandb's panels draw only the first ten unless told otherwise
_GROUPINGS = {
    "model": "model.name",
    "strategy": "parallel.name",
    "torch version": "environment.versions.torch",
}
_BARS = {
    "Throughput": ("Tokens/s of all ranks", ["good/eager/tokens_per_s", "good/compiled/tokens_per_s"]),
    "Memory": (
        "Peak bytes of the worst rank",
        ["good/eager/peak_memory_bytes", "good/compiled/peak_memory_bytes"],
    ),
    "Speed-up": ("Eager over compiled step time", ["good/speedup"]),
    "Compression": ("Eager over compiled peak memory", ["good/compression_ratio"]),
    "Accuracy": ("Share of checked runs that pass", ["accuracy/passed"]),
    "Graph breaks": ("Graph breaks", ["compile/graph_breaks"]),
}


def main(arguments: Sequence[str]) -> int:
    parser = CommandParser(
        "dashboard",
        "Saves a new view of a wandb project that compares its runs, and prints its address.",
        "exit codes: 0 saved, 1 the server refused or did not answer, 2 bad input",
    )
    parser.add_argument(
        "results", nargs="*", metavar="RESULTS", help="take the swept keys from these results"
    )
    parser.add_argument("--project", default=os.environ.get("WANDB_PROJECT") or "distbench")
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY"), help="default: that of the login")
    parser.add_argument("--name", default="distbench", help="the name of the view")
    parser.add_argument("--keys", metavar="KEY,...", help="the axes of the parallel coordinates")
    options = parser.parse_intermixed_args(arguments)
    axes = _typed_axes(options.keys) if options.keys else swept_keys(options.results) or DEFAULT_AXES

    if not importlib.util.find_spec("wandb_workspaces"):
        raise BadInput("dashboard needs wandb-workspaces; in the clone, run: pip install '.[dashboard]'")
    # With WANDB_SILENT, looking for a login needs no network.
    os.environ["WANDB_SILENT"] = "true"
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        if not wandb.login(prompt=False, verify=False):
            raise BadInput("a workspace lives on the wandb server; run `wandb login` or set WANDB_API_KEY")
        entity = options.entity or wandb.Api().default_entity
        if not entity:
            raise BadInput("the login has no default entity; give one with --entity")
        url = build_workspace(entity, options.project, options.name, axes).save().url
    except BadInput:
        raise
    except Exception as error:  # the client's errors share no base class
        print(
            f"distbench: the workspace was not saved: {one_line(redact(first_line(error)))}", file=sys.stderr
        )
        return EXIT_FAILED
    print_lines([url])
    return EXIT_GOOD


def _typed_axes(text: str) -> list[str]:
    from distbench.config.schema import known_keys

    known = {*known_keys(), "world_size"}
    axes = []
    for key in filter(None, map(str.strip, text.split(","))):
        key = "world_size" if key == "nproc" else f"{key}.name" if f"{key}.name" in known else key
        if key not in known and not key.startswith(("model.config.", "environment.")):
            raise unknown("key", key, known, most=10)
        axes.append(key)
    return axes


def swept_keys(results: Sequence[str]) -> list[str]:
    """The keys that vary among these results, under the names that wandb has for them."""
    setups = group_launches(find_launches(results))
    asked = {key for setup in setups for key in setup.settings}
    typed = {key for setup in setups for key in setup.settings if setup.typed(key)}
    keys = []
    for key in varying_keys(setups):
        if key.startswith("versions.") or key == "nodes":
            keys.append(f"environment.{key}")
        # The rest of a model's keys follow from its name.
        elif key in asked and (key == "model.name" or key in typed or not key.startswith("model.")):
            keys.append(key)
    return keys[:_MOST_AXES]


def build_workspace(entity: str, project: str, name: str, axes: Sequence[str]) -> "Workspace":
    import wandb_workspaces.reports.v2 as wr
    import wandb_workspaces.workspaces as ws

    def bars(title: str, keys: list[str]) -> list[Any]:
        return [
            wr.BarPlot(
                title=f"{title}, mean by {grouping}",
                metrics=list(keys),
                groupby=wr.Config(key),
                groupby_aggfunc="mean",
                groupby_rangefunc="minmax",
                max_runs_to_show=_MOST_RUNS,
            )
            for grouping, key in _GROUPINGS.items()
        ]

    trade_offs: list[Any] = [
        wr.ScatterPlot(
            title=f"Throughput against memory, {arm}",
            x=wr.SummaryMetric(f"good/{arm}/peak_memory_bytes"),
            y=wr.SummaryMetric(f"good/{arm}/tokens_per_s"),
        )
        for arm in ("compiled", "eager")
    ]
    # One plot an arm, since a run that lacks a column has no whole line, and compile=none has one arm.
    sweeps: list[Any] = [
        wr.ParallelCoordinatesPlot(
            title=f"Swept keys, {arm}",
            columns=[
                *(wr.ParallelCoordinatesPlotColumn(wr.Config(key)) for key in axes),
                wr.ParallelCoordinatesPlotColumn(wr.SummaryMetric(f"good/{arm}/peak_memory_bytes")),
                wr.ParallelCoordinatesPlotColumn(wr.SummaryMetric(f"good/{arm}/tokens_per_s")),
            ],
        )
        for arm in ("compiled", "eager")
    ]
    panels = {section: bars(*drawn) for section, drawn in _BARS.items()}
    panels |= {"Trade-offs": trade_offs, "Sweep": sweeps, "Runs": [wr.RunComparer(diff_only="split")]}
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[ws.Section(name=title, panels=drawn, is_open=True) for title, drawn in panels.items()],
    )
