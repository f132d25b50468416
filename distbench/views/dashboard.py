"""A wandb workspace that compares the runs of a sweep: which runs it shows, and its table of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distbench.config.keys import Role
from distbench.config.schema import known_keys
from distbench.errors import unknown
from distbench.results.labels import varying_keys
from distbench.results.meshes import has_degrees
from distbench.results.setups import Setup
from distbench.views.report.contents import Contents
from distbench.views.report.markdown import winners_markdown
from distbench.views.wandb_runs import select_runs

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

DEFAULT_AXES = Role.AXIS.keys
_MOST_AXES = 12
MOST_CONTESTS = 40  # each has a dozen panels, and wandb's page slows with some hundreds
_OPEN_SECTIONS = 4
_HEADLINE = ("good/arm", "good/peak_memory_gib", "good/mfu", "speedup", "status", "phase", "error/message")


def typed_axes(text: str) -> list[str]:
    known = {*known_keys(), "world_size"}
    axes = []
    for key in filter(None, map(str.strip, text.split(","))):
        key = "world_size" if key == "nproc" else f"{key}.name" if f"{key}.name" in known else key
        if key not in known and not key.startswith(("model.config.", "environment.")):
            raise unknown("key", key, known, most=10)
        axes.append(key)
    return axes


def swept_keys(setups: Sequence[Setup]) -> list[str]:
    """The keys that vary among these setups, under the names that wandb has for them."""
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


def build_workspace(
    entity: str, project: str, name: str, axes: Sequence[str], contents: Contents, named: Sequence[str]
) -> "Workspace":
    """A view of the results that were named, or of the whole project if none was."""
    import wandb_workspaces.reports.v2 as wr
    import wandb_workspaces.workspaces as ws

    from distbench.views import panels

    contests, filters = contents.contests[:MOST_CONTESTS], list[Any]()
    if named:
        verdict = winners_markdown(contents) or "No setup has a figure, since each one failed."
        saved = "This text is of the results as they were when the view was saved."
        layout = wr.Layout(w=24, h=8)
        sections = [("What won", [wr.MarkdownPanel(markdown=f"{verdict}\n\n{saved}", layout=layout)])]
        sections += panels.sections_of(contests, axes)
        runs = select_runs(list(contents.labels), named)
        filters.append(
            ws.Metric("Group").isin(runs.groups) if runs.groups else ws.Metric("ID").isin(runs.ids)
        )
        filters += [ws.Metric("ID").notin(runs.left_out)] if runs.left_out else []
    else:
        sections = panels.sections_of_any_runs(axes)
    sections.append(("Runs", [wr.RunComparer(diff_only="split")]))  # type: ignore[list-item]
    by_sequence = any(contest.unit == "sequences/s" for contest in contests)
    rate = "good/sequences_per_s" if by_sequence else "good/tokens_per_s"
    mesh = ["sharding/mesh"] if any(has_degrees(setup.settings) for setup in contents.labels) else []
    # The server keeps each top-level key of a config below `value`.
    columns = [
        f"config:{first}.value{dot}{rest}" for first, dot, rest in (key.partition(".") for key in axes)
    ]
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[
            ws.Section(name=title, panels=list(drawn), is_open=place < _OPEN_SECTIONS)
            for place, (title, drawn) in enumerate(sections)
        ],
        settings=ws.WorkspaceSettings(max_runs=panels.MOST_RUNS),
        runset_settings=ws.RunsetSettings(
            filters=filters,
            order=[ws.Ordering(ws.Summary(rate), ascending=False)],
            pinned_columns=[*columns, *(f"summary:{key}" for key in (*mesh, rate, *_HEADLINE))],
        ),
    )
