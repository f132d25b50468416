"""How many traced steps a finding takes."""

from types import SimpleNamespace
from unittest import mock

import pytest

from distbench.measure import diagnosis, findings
from distbench.results.record import Arm, Bottleneck


@pytest.mark.parametrize(
    ("cause", "median_ms", "traced_ms", "traces"),
    [
        (None, 100, 100, 1),
        ("exposed_communication", 100, 100, 3),
        ("exposed_communication", 1500, 1600, 1),
        ("exposed_communication", 1500, 2000, 3),
        ("straggler", 1500, 1600, 3),
    ],
)
def test_only_a_long_step_of_the_usual_time_settles_a_cause_alone(cause, median_ms, traced_ms, traces):
    stepper = mock.MagicMock(uses_cuda_graphs=False, full_steps=[0, 1, 2])
    stepper.task.rounds.return_value = 1
    result = SimpleNamespace(arms=lambda: {"eager": Arm(step_ms=median_ms)})
    traced = SimpleNamespace(slowest=SimpleNamespace(step_ms=traced_ms), saw_device=True)
    found = [Bottleneck(cause, "", "")] if cause else []
    with (
        mock.patch.object(diagnosis, "trace_again", return_value=traced) as trace,
        mock.patch.object(findings, "from_traces", return_value=found),
    ):
        assert diagnosis.diagnose(stepper, result, None) == (found, [])
    assert trace.call_count == traces
