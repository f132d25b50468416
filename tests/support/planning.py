"""Plans in this process."""

from distbench.config.compose import load_config, load_group
from distbench.config.hardware import parse_hardware
from distbench.plan.estimate import make_plan

H100 = parse_hardware(load_group("hardware", "h100") | {"name": "h100"})
SHAPE = "size=tiny batch_size=8 seq_len=128"


def plan(keys, hardware=H100, world_size=8, whole=False):
    return make_plan(load_config(keys.split()), hardware, world_size, whole)
