"""Every model of the catalogue passes at size=tiny."""

import pytest
from false_alarms import distinct_tiny_models


@pytest.mark.parametrize("task", ["train", "infer"])
@pytest.mark.parametrize("name", distinct_tiny_models())
def test_tiny_model_passes_sharded_and_compiled(pair, name, task):
    result = pair.benchmark(f"model={name}", f"task={task}", "accuracy=only")
    assert (result.status, result.accuracy.scope) == ("pass", "full")
    assert result.sharding.units >= 3
    assert result.accuracy.baseline_error < 1e-5  # the reference is the same model, so the check is sharp
