"""What `plan` and `tune` read alike from a command line. Reading it needs no torch."""

from dataclasses import dataclass
from typing import Any

from distbench.config.command_line import ConfigFiles, Settings
from distbench.config.grid import whole_number
from distbench.config.hardware import Hardware, parse_hardware, take_hardware
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.jobs.booking import count_gpus
from distbench.jobs.points import compose_points

MAX_WORLD_SIZE = 2**17


@dataclass(frozen=True)
class Request:
    settings: Settings  # the keys of a run, as typed
    files: ConfigFiles
    config: Config
    world_size: int | None
    hardware: dict[str, Any]

    @property
    def is_local(self) -> bool:
        return "name" not in self.hardware

    def find_hardware(self, world_size: int) -> Hardware:
        if not self.is_local:
            return parse_hardware(self.hardware)
        from distbench.plan.local import local_hardware

        return parse_hardware(local_hardware(self.config, world_size) | self.hardware)


def read_request(settings: Settings, files: ConfigFiles) -> Request:
    """Parts the hardware and the ranks from a run's keys. Ranks may be given as to `run` or `submit`."""
    settings = dict(settings)
    hardware = take_hardware(settings, files.directory)
    if "gpus_per_node" in settings:
        settings["gpus_per_node"] = str(count_gpus(settings["gpus_per_node"]))
    counts = {
        key: whole_number(key, settings.pop(key), 1, MAX_WORLD_SIZE)
        for key in ("world_size", "nodes", "gpus_per_node", "nproc")
        if key in settings
    }
    world_size = counts.pop("world_size", None)
    if counts:
        each = counts.get("nproc") or counts.get("gpus_per_node") or int(hardware.get("gpus_per_node", 1))
        if world_size and "nodes" not in counts:
            counts["nodes"] = max(1, world_size // each)
        launched = counts.get("nodes", 1) * each
        if world_size not in (None, launched):
            raise BadInput(f"world_size={world_size} is not {counts['nodes']} node(s) of {each}")
        world_size = whole_number("world_size", str(launched), 1, MAX_WORLD_SIZE)
        hardware["gpus_per_node"] = each
    [point] = compose_points([settings], files)
    return Request(settings, files, point.config, world_size, hardware)
