"""A real sweep that commit 7b1c5ed wrote, with the keys below.

Only the strings that named its machine were replaced: the hosts, the platform and the cache's path.
"""

import shutil

from paths import FIXTURES

SWEEP_V1 = FIXTURES / "sweep_v1"
SWEEP_V1_KEYS = (
    *("model=toy", "size=tiny", "parallel=fsdp,ddp", "compile=aot_eager"),
    *("device=cpu", "nproc=2", "steps=3", "wandb.mode=disabled"),
)


def copy_sweep_v1(folder):
    return shutil.copytree(SWEEP_V1, folder / "sweep_v1")
