import os
from pathlib import Path

import pytest
from hypothesis import settings
from paths import CHECKOUT, SUPPORT
from ranks_pool import RanksPool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test may find the developer's wandb login, or reach the hosted service."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        for name in list(os.environ):
            if name.startswith(("WANDB_", "SLURM_")) or name in ("NETRC", "XDG_CONFIG_HOME"):
                patch.delenv(name)
        patch.setenv("DISTBENCH_TEST_RUNS", str(tmp_path_factory.mktemp("runs")))
        patch.setenv("HOME", str(home))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("PYTHONPATH", os.pathsep.join([str(CHECKOUT), str(SUPPORT)]))
        yield


@pytest.fixture(scope="session")
def pair():
    """Two gloo ranks."""
    with RanksPool(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def single():
    with RanksPool(1) as pool:
        yield pool


@pytest.fixture(scope="module")
def quartet():
    with RanksPool(4) as pool:
        yield pool
