"""What `plan` and `tune` read alike from a command line. Reading it needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

from distbench.config.command_line import ConfigFiles, Settings
from distbench.config.grid import whole_number
from distbench.config.hardware import Hardware, data_sheet, parse_hardware, take_hardware
from distbench.config.schema import Config
from distbench.errors import BadInput
from distbench.jobs.booking import count_gpus
from distbench.jobs.points import compose_points
from distbench.results.budget import parse_tokens
from distbench.results.origin import TRUST, Origin, with_origin

MAX_WORLD_SIZE = 2**17


@dataclass(frozen=True)
class Request:
    settings: Settings  # the keys of a run, as typed
    files: ConfigFiles
    config: Config
    world_size: int | None
    hardware: dict[str, Any]
    tokens: int | None = None  # of the job to budget for
    origin: Origin | None = None  # of --from

    @property
    def is_local(self) -> bool:
        return "name" not in self.hardware

    def find_hardware(self, world_size: int) -> Hardware:
        """With what the run of --from tells of it."""
        hardware = self._plain_hardware(world_size)
        if (origin := self.origin) is None or not origin.results:
            return hardware
        from distbench.plan.calibration import calibrate

        model = self.config.model
        trusted = model.trust_remote_code and model.hub == origin.result.config["model"]["hub"]
        [run] = compose_points([origin.settings | ({TRUST: "true"} if trusted else {})], self.files)
        # The cores of this machine are shared among as many ranks as there are.
        ranks = origin.world_size or 1
        theirs = hardware if ranks == world_size else self._plain_hardware(ranks)
        return replace(hardware, calibration=calibrate(origin, run.config, self.config, theirs))

    def _plain_hardware(self, world_size: int) -> Hardware:
        if not self.is_local:
            return parse_hardware(self.hardware)
        from distbench.probe.local import local_hardware

        return parse_hardware(local_hardware(self.config, world_size) | self.hardware)


def read_request(settings: Settings, files: ConfigFiles, origin: Origin | None = None) -> Request:
    """Parts the hardware and the ranks from a run's keys. Ranks may be given as to `run` or `submit`."""
    typed_keys, settings = {key.lstrip("+") for key in settings}, dict(with_origin(settings, origin))
    tokens = parse_tokens(settings.pop("tokens")) if "tokens" in settings else None
    of_run = origin and origin.results and not {"hardware", "+hardware"} & settings.keys()
    hardware = take_hardware(settings, files.directory)
    if origin and of_run:
        hardware = _hardware_of(origin) | hardware
    if origin and not origin.results and origin.nodes > 1 and origin.world_size:
        typed = "hardware.gpus_per_node" in typed_keys
        hardware |= {} if typed else {"gpus_per_node": origin.world_size // origin.nodes}
    if origin and "name" in hardware and origin.settings.get("device") == settings.get("device"):
        settings.pop("device", None)  # the hardware says which it is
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
    if origin and not world_size:
        world_size = origin.world_size
    return Request(settings, files, point.config, world_size, hardware, tokens, origin)


def _hardware_of(origin: Origin) -> dict[str, Any]:
    """The GPUs that a run had. Empty for a CPU, for which this machine stands."""
    memory = origin.result.environment.get("device_memory_bytes")
    if origin.result.config.get("device") != "cuda" or len(origin.devices) != 1:
        return {}
    [name] = origin.devices
    values = data_sheet(name) | {"name": name, "device_name": name} | ({"memory": memory} if memory else {})
    return values | ({"gpus_per_node": (origin.world_size or 1) // origin.nodes} if origin.nodes > 1 else {})
