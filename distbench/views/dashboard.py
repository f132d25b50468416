"""A wandb workspace that compares the runs of a project."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distbench.config.keys import Role
from distbench.config.schema import known_keys
from distbench.errors import unknown
from distbench.results.labels import varying_keys
from distbench.results.launches import find_launches
from distbench.results.setups import group_launches

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

DEFAULT_AXES = Role.AXIS.keys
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


def typed_axes(text: str) -> list[str]:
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
    typed = {key for setup in setups for key in setup.settings if key in setup.typed}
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

    trade_offs: list[Any] = []
    sweeps: list[Any] = []
    # One plot an arm, since a run that lacks a column has no whole line, and compile=none has one arm.
    for arm in ("compiled", "eager"):
        memory = wr.SummaryMetric(f"good/{arm}/peak_memory_bytes")
        rate = wr.SummaryMetric(f"good/{arm}/tokens_per_s")
        trade_offs.append(wr.ScatterPlot(title=f"Throughput against memory, {arm}", x=memory, y=rate))
        shown: list[Any] = [*map(wr.Config, axes), memory, rate]
        columns = [wr.ParallelCoordinatesPlotColumn(each) for each in shown]
        sweeps.append(wr.ParallelCoordinatesPlot(title=f"Swept keys, {arm}", columns=columns))
    panels = {section: bars(*drawn) for section, drawn in _BARS.items()}
    panels |= {"Trade-offs": trade_offs, "Sweep": sweeps, "Runs": [wr.RunComparer(diff_only="split")]}
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[ws.Section(name=title, panels=drawn, is_open=True) for title, drawn in panels.items()],
    )
