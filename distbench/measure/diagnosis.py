"""Gathers the evidence for a run's findings, after the timing, and as little of it as settles them."""

from distbench.config.schema import Config
from distbench.measure import findings
from distbench.measure.profile import Traced, trace_again
from distbench.measure.steps import Stepper
from distbench.results.record import Bottleneck, Result
from distbench.runtime.attempts import Setback

_MOST_TRACES = 3
_LONG_STEP_MS = 1000
_USUAL = 1.2  # times the median step; tracing itself adds a little
# A trace grows with the calls of blocks in a step, a backward pass counting twice. This lets in 80 blocks
# that train with grad_accum=4, and keeps out a long generation, whose trace would take gigabytes a rank.
MOST_TRACED_CALLS = 1100
_NOT_SOUGHT = "stragglers, exposed communication and the optimizer's share were not looked for"


def diagnose(stepper: Stepper, result: Result, profiled: Traced | None) -> tuple[list[Bottleneck], list[str]]:
    """Returns the findings that need a trace, and a note if none could be had.

    `profiled` is the faster arm's step, if profile=true has traced one.
    """
    config = stepper.workload.config
    if not config.diagnose or (stepper.ranks.world_size == 1 and not config.trains):
        return [], []
    if not profiled and (obstacle := _obstacle(stepper)):
        return [], [f"{_NOT_SOUGHT}, since {obstacle}; profile=true traces it all the same"]
    traces, steps = [profiled] if profiled else [], stepper.full_steps[-_MOST_TRACES:]
    try:
        while not traces or (len(traces) < _MOST_TRACES and _needs_another(traces, result, config)):
            # Other batches each time, or the rank that drew the longest would seem to straggle.
            step = steps[-1 - len(traces) % len(steps)]
            traces.append(trace_again(stepper, findings.faster_arm(result)[0], step))
    except Setback as setback:
        return [], [f"{_NOT_SOUGHT}, since a trace could not be read: {setback}"]
    blind = (
        [] if traces[0].saw_device else [f"{_NOT_SOUGHT}, since the profiler saw none of the device's work"]
    )
    return findings.from_traces(traces, result, config), blind


def _needs_another(traces: list[Traced], result: Result, config: Config) -> bool:
    """A cause may be one step's bad luck, unless that step was long and took about its usual time.

    Not so a straggler, which may only have drawn the longest examples.
    """
    found, ms = findings.from_traces(traces, result, config), traces[-1].slowest.step_ms
    usual = _LONG_STEP_MS <= ms <= _USUAL * (findings.faster_arm(result)[1].step_ms or 0)
    return any(each.cause == "straggler" or not usual for each in found)


def _obstacle(stepper: Stepper) -> str | None:
    config, blocks = stepper.workload.config, len(stepper.workload.layout.blocks)
    if stepper.uses_cuda_graphs:  # torch's profiler has crashed on them, with some versions of CUDA
        return "a step with CUDA graphs is not traced unasked"
    if stepper.task.rounds(config) * max(blocks, 1) * (3 if config.trains else 1) > MOST_TRACED_CALLS:
        return "a trace of this step would be large"
    return None
