"""Reads a Chrome trace of torch's profiler, and says where the time of a marked step went."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from distbench.results.record import STEP_PARTS, StepProfile

Span = tuple[float, float]
_PASSES = ("forward", "backward", "optimizer")
_COPIES = ("gpu_memcpy", "gpu_memset")
_HOST_COLLECTIVES = ("gloo:", "shared_memory:")
_HOST_COMPUTE = ("aten::", "mkldnn::", "mkl::", "## Call CompiledFxGraph")
# Fused kernels alone. Attention that is written out as products and a softmax counts as those.
_ATTENTION = re.compile(
    r"(flash|efficient|cudnn|flex|fused|packed)_att|flash_?(fwd|bwd|attn)|fmha|sdpa|attn_(fwd|bwd)"
)
_PRODUCT_OPERATOR = re.compile(
    r"::_?(\w+_)?(b?mm|addmm|addbmm|baddbmm|mv|addmv|linear|matmul|convolution|conv\dd)(_backward|_\w*wise)?_?$"
)
_PRODUCT_KERNEL = re.compile(r"gemm|gemv|nvjet|cutlass|xmma|cijk_|[wd]grad|fprop|conv(?!ert)|^triton_tem_")
# Inductor names a kernel after all that it was fused from, which may be a product's bias or a copy for one.
_GENERATED_ELEMENTWISE = re.compile(r"triton_(poi|red|per|for)_")


class Event(NamedTuple):
    """Times are microseconds."""

    name: str
    category: str
    thread: object
    start: float
    end: float
    link: int | None  # shared by a kernel and the operator that launched it


def read_events(path: Path) -> list[Event]:
    """Keeps little of each event, since a step of a 70B model has hundreds of thousands."""

    def slim(entry: dict[str, Any]) -> Any:
        if "ph" not in entry:
            return entry
        if entry["ph"] != "X":
            return None
        start, link = entry["ts"], entry.get("args", {}).get("External id")
        return Event(entry["name"], entry.get("cat", ""), entry.get("tid"), start, start + entry["dur"], link)

    trace = json.loads(path.read_text(errors="replace"), strict=False, object_hook=slim)
    return [event for event in trace["traceEvents"] if event]


def has_kernels(events: list[Event]) -> bool:
    return any(event.category == "kernel" for event in events)


def read_step(events: list[Event], arm: str, rank: int, collective_bytes: dict[str, int]) -> StepProfile:
    [step] = _marked(events, arm)
    inside = [event for event in events if step.start <= event.start <= step.end]
    forward, backward, optimizer = (
        covered(_spans(_marked(inside, name), step.end)) / 1000 or None for name in _PASSES
    )
    parts_ms = _split(_on_device(inside) if has_kernels(inside) else _on_host(inside, step.thread), step)
    return StepProfile(
        slowest_rank=rank,
        step_ms=(step.end - step.start) / 1000,
        forward_ms=forward or 0.0,
        backward_ms=backward,
        optimizer_ms=optimizer,
        exposed_communication_ms=parts_ms["communication"],
        communicated_bytes=sum(collective_bytes.values()),
        collective_bytes=collective_bytes,
        parts_ms=parts_ms,
    )


def _on_device(events: list[Event]) -> dict[str, list[Event]]:
    operators = {event.link: event.name for event in events if event.category == "cpu_op" and event.link}
    kinds: dict[str, list[Event]] = {"copies": [event for event in events if event.category in _COPIES]}
    for event in events:
        if event.category == "kernel":
            kinds.setdefault(kernel_part(event.name, operators.get(event.link or 0, "")), []).append(event)
    return kinds


def _on_host(events: list[Event], thread: object) -> dict[str, list[Event]]:
    collectives = [event for event in events if event.name.startswith(_HOST_COLLECTIVES)]
    kinds = {"communication": collectives}
    # gloo's own threads copy and add too, which is part of communicating.
    copying = sorted(
        (event.start, event.end) for event in collectives if event.name.startswith("shared_memory:")
    )
    # By bisection, since a deep model has a thousand of them. They follow one another on one thread.
    starts = [start for start, _ in copying]
    for event in events:
        if event.thread == thread and event.name.startswith(_HOST_COMPUTE):
            begun = bisect_right(starts, event.start)
            if not begun or event.start > copying[begun - 1][1]:
                kinds.setdefault(operator_part(event.name), []).append(event)
    return kinds


@cache
def operator_part(operator: str) -> str:
    if _ATTENTION.search(operator):
        return "attention"
    return "products" if _PRODUCT_OPERATOR.search(operator) else "elementwise"


@cache
def kernel_part(kernel: str, operator: str) -> str:
    """Libraries rename their kernels often, so the operator goes first. A replayed CUDA graph shows none."""
    kernel = kernel.lower()
    if "nccl" in kernel:
        return "communication"
    if _GENERATED_ELEMENTWISE.match(kernel):
        return "elementwise"
    if (part := operator_part(operator)) != "elementwise":
        return part
    if _ATTENTION.search(kernel):
        return "attention"
    return "products" if _PRODUCT_KERNEL.search(kernel) else "elementwise"


def _split(kinds: dict[str, list[Event]], step: Event) -> dict[str, float]:
    """Each moment goes to the first kind that is at work in it, so that the parts add up to the step."""
    parts, spans, so_far = dict.fromkeys(STEP_PARTS, 0.0), list[Span](), 0.0
    for kind in ("attention", "products", "elementwise", "communication", "copies"):
        spans += _spans(kinds.get(kind, []), step.end)
        before, so_far = so_far, covered(spans)
        parts["elementwise" if kind == "copies" else kind] += max(0.0, so_far - before) / 1000
    parts["idle"] = max(0.0, step.end - step.start - so_far) / 1000
    return parts


def _marked(events: list[Event], label: str) -> list[Event]:
    # On a GPU each mark stands a second time, as a gpu_user_annotation.
    return [e for e in events if e.name == f"distbench:{label}" and e.category == "user_annotation"]


def _spans(events: Iterable[Event], latest: float) -> list[Span]:
    return [(event.start, min(event.end, latest)) for event in events]


def covered(spans: list[Span]) -> float:
    """The length of the union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
