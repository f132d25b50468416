"""Names the cause of a failure whose own words show only its effect."""

import re

from distbench.errors import FIND_UNUSED, UNUSED_UNDER_DDP

# As faulthandler names them. Its spelling of the fourth differs between releases of Python.
_SIGNALS = {
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_FREED_WEIGHT = re.compile("out of bounds for storage of size 0|its data is not allocated yet")
_IN_BACKWARD = re.compile(r"in _engine_run_backward\b")
_IN_FSDP_COLLECTIVE = re.compile(r"fsdp\W_fully_shard\W_fsdp_collectives\.py")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_VIEW_ADVICE = "Write x = x + y in place of x += y, or clone the view first, or use model.wrap=root"


def view_write(unit: str) -> str:
    return (
        f"the model writes in place to a view that {unit} returned, which drops the hook by which FSDP "
        f"gathers that unit for backward. {_VIEW_ADVICE}"
    )


def explain_error(message: str, trace: str, written_view: str | None) -> str:
    """`written_view` is a unit whose output the model was seen to overwrite."""
    if "Expected to have finished reduction in the prior iteration" in message:
        return UNUSED_UNDER_DDP  # torch's own advice names an argument of its constructor
    if not _IN_BACKWARD.search(trace):
        return message
    if written_view:
        return f"{message.rstrip('.')}. The likely cause: {view_write(written_view)}"
    if _FREED_WEIGHT.search(message):
        return (
            f"{message.rstrip('.')}. Backward met a weight that FSDP had freed. That follows an in-place "
            "write to a view that a unit returned, or an output in a container other than a tuple, list, "
            "dict or dataclass; model.wrap=root avoids both"
        )
    return message


def explain_death(last_words: str, written_view: str | None) -> str:
    """`last_words` is what faulthandler wrote as the rank died. It cannot see SIGKILL."""
    name = next(
        (name for text, name in _SIGNALS.items() if f"Fatal Python error: {text}" in last_words), None
    )
    if name is None:
        return (
            "died without a word: SIGKILL, as from the kernel when memory runs out, "
            "unless the model's code ended the process"
        )
    # Threads are listed newest first, so the main one comes last. A thread of gloo or NCCL is not listed.
    threads = re.split(r"^(?=Current thread|Thread)", last_words, flags=re.MULTILINE)
    crashed = next((text for text in threads if text.startswith("Current") and _FRAME.search(text)), None)
    frame = _FRAME.search(crashed or threads[-1])
    where = " in {2} ({0}:{1})".format(*frame.groups()) if frame else ""
    message = f"crashed with {name}{where}"
    if name == "SIGABRT" and _IN_FSDP_COLLECTIVE.search(last_words):
        return f"{message}, inside a collective of FSDP. {_unlike_ranks('abort')}"
    return explain_error(message, last_words, written_view)


def explain_hang(message: str, stacks: list[str]) -> str:
    """`stacks` are those of ranks that all wait inside torch."""
    in_backward = [bool(_IN_BACKWARD.search(stack)) for stack in stacks]
    if any(map(_IN_FSDP_COLLECTIVE.search, stacks)) or (any(in_backward) and not all(in_backward)):
        return f"{message}. {_unlike_ranks('hang')}"
    return message


def _unlike_ranks(effect: str) -> str:
    return (
        f"Ranks that use different parameters {effect} this way; if these do, use {FIND_UNUSED}, "
        "and name in model.wrap only classes that every rank runs"
    )
