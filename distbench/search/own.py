"""The user's own settings in `tune --from`: their row, and how the winner differs from them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from distbench.config.command_line import ConfigFiles, Settings, as_words
from distbench.config.degrees import largest_divisor, rows_a_rank
from distbench.config.keys import Role, is_among, short_key
from distbench.errors import BadInput
from distbench.results.origin import Origin
from distbench.results.setups import flatten, show
from distbench.search.advice import Advice, Goal, Placing, make_placing
from distbench.search.planner import Planner
from distbench.search.request import Request, read_request
from distbench.search.search import Candidate
from distbench.search.space import Choices

_SPELLED_OUT = (
    "batch_size",
    "grad_accum",
    "parallel",
    "checkpointing",
    "parallel.reshard_after_forward",
    "recipe",
)
_NO_CHANGE = (Role.BOOKKEEPING | Role.HARMLESS).keys
_FOLLOWERS = ("compile.decompose_mm", "tuned")  # of other keys


def own_request(
    origin: Origin,
    typed: Settings,
    listed: Choices,
    files: ConfigFiles,
    sizes: Sequence[int | None],
    global_batch: int | None,
) -> Request | BadInput:
    """What `run --from` would run with the same keys. A list of values leaves the origin's own in place."""
    settings = {key: text for key, text in typed.items() if len(listed.get(key, ())) < 2}
    if not origin.results:  # a trainer has no levers, and accelerate's file no batch
        settings = {key: text for key, text in settings.items() if not is_among(key, ("recipe", "tuned"))}
        if "batch_size" in listed and "batch_size" not in origin.settings:
            settings["batch_size"] = listed["batch_size"][0]
    if settings.get("batch_size") == "auto":
        del settings["batch_size"]
    if len(sizes) > 1:
        settings["world_size"] = str(origin.world_size if origin.world_size in sizes else sizes[0])
    try:
        request = read_request(settings, files, origin)
        if not (global_batch and request.config.trains and request.world_size):
            return request
        each = rows_a_rank(global_batch, request.world_size // request.config.parallel.ranks_a_batch or 1)
        rows = largest_divisor(each, request.config.rows)
        return read_request(
            settings | {"batch_size": str(rows), "grad_accum": str(each // rows)}, files, origin
        )
    except BadInput as error:
        return error


def own_strategy(request: Request, typed: Settings) -> Settings:
    """The search of a file is one of FSDP2, and the file's DDP or FSDP1 competes in it."""
    settings, is_file = request.settings, request.origin and not request.origin.results
    if not is_file or "parallel" in typed or settings["parallel"] not in ("ddp", "fsdp1"):
        return {}
    return {"parallel": settings["parallel"]} | (
        {"precision": "amp"} if settings["precision"] == "amp" else {}
    )


def plan_own(
    own: Request | BadInput | None, planner: Planner, fixed: Settings, like: Candidate, world_size: int
) -> Candidate | BadInput | None:
    """As a candidate, whose settings undo whatever `fixed` has and the user's job has not."""
    if not isinstance(own, Request):
        return own
    values = _as_settings(asdict(own.config))
    differing = [key for key in (*own.settings, *fixed) if own.settings.get(key) != fixed.get(key)]
    keys = [*(key for key in _SPELLED_OUT if key in like.settings), *differing]
    settings = {key: own.settings.get(key) or values[key] for key in keys if key in values}
    settings.pop("accuracy", None)
    try:
        return Candidate(settings, planner.plan(settings, own.world_size or world_size))
    except BadInput as error:
        return error


def _as_settings(config: dict[str, Any]) -> Settings:
    return {short_key(key): show(value) for key, value in flatten(config).items()}


def with_own_row(
    advice: Advice,
    own: Candidate | BadInput | None,
    fitting: Sequence[Candidate],
    goal: Goal,
    origin: Origin | None,
) -> Advice:
    if own is None or origin is None:
        return advice
    if isinstance(own, BadInput):
        return replace(advice, notes=[*advice.notes, f"The settings of {origin.path} have no row: {own}"])
    ranking = advice.ranking
    if ranking and not any(row.own for row in ranking):
        memory = None if advice.measured else own.plan.peak_memory_bytes
        unfit = make_placing(
            own, goal, None, None, verdict="does not fit", step_ms=None, peak_memory_bytes=memory, launches=0
        )
        ranking = [*ranking, unfit]
    if not advice.command:
        return replace(advice, ranking=ranking)
    [row] = (row for row in ranking if row.own)
    winner = next(each for each in fitting if goal.command(each) == advice.command)
    changes, gain = _changes(own, winner), _gain(ranking[0], row)
    notes = [*advice.notes, *_doubts(own, origin), _sentence(row, gain, changes, advice.measured, origin)]
    return replace(advice, ranking=ranking, notes=notes, gain=gain, changes=changes)


def _gain(winner: Placing, own: Placing) -> float | None:
    if own.verdict not in ("winner", "tied", "slower", "costlier", "marginal", "over the limit"):
        return None
    if winner.tokens_per_s and own.tokens_per_s:
        return winner.tokens_per_s / own.tokens_per_s
    rates = [
        row.global_batch_size / row.step_ms for row in (winner, own) if row.global_batch_size and row.step_ms
    ]
    return rates[0] / rates[1] if len(rates) == 2 else None


def _changes(own: Candidate, winner: Candidate) -> Settings:
    before, after = (
        flatten(each.plan.config | {"world_size": each.plan.world_size}) for each in (own, winner)
    )
    keys = [key for key in after if before.get(key) != after[key]]
    told = (key for key in keys if not is_among(key, (*_NO_CHANGE, *_FOLLOWERS)))
    return {short_key(key): show(after[key]) for key in told}


def _sentence(row: Placing, gain: float | None, changes: Settings, measured: bool, origin: Origin) -> str:
    today = f"what you run today ({origin.path})"
    if row.verdict == "winner":
        return f"No candidate beats {today}."
    how = f"by changing {len(changes)} key(s): {' '.join(as_words(changes))}"
    if gain is None:
        return f"There is no speed for {today}, whose row says `{row.verdict}`. The winner runs {how}."
    tie = " That is a tie." * (row.verdict == "tied")
    verb = "is" if measured else "is planned to be"
    return f"The winner {verb} {gain:.2f} times as fast as {today}, {how}.{tie}"


def _doubts(own: Candidate, origin: Origin) -> list[str]:
    """Where the row may not be the user's job."""
    if origin.results:
        return ["Your row is the run's settings with the keys that you typed."]
    config = own.plan.config
    values = _as_settings(config)
    stated = {"checkpointing": "none", "parallel.reshard_after_forward": "true"} | origin.settings
    typed = [f"{key}={values[key]}" for key, text in stated.items() if values.get(key, text) != text]
    told = f"batch_size={config['batch_size']} grad_accum={config['grad_accum']} seq_len={config['seq_len']}"
    notes = [f"Your row is distbench's own loop with the file's settings and {' '.join([told, *typed])}."]
    if config["device"] == "cpu" and config["parallel"]["name"] not in ("ddp", "none"):
        notes.append(
            "On a CPU, accelerate runs DDP when it is asked for FSDP. Your row is FSDP all the same."
        )
    if config["compile"]["name"] == "none" == origin.settings.get("compile"):
        notes.append("Your file does not compile. compile=none,inductor searches that too.")
    return notes
