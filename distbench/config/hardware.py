"""The hardware that a plan is made for. Rates are a device's, one way, in decimal units."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from distbench.common.units import parse_size
from distbench.config.command_line import Settings
from distbench.config.compose import load_group
from distbench.config.schema import Count, Schema, explain
from distbench.errors import unknown

Rate = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class Hardware(Schema):
    name: str
    memory: str
    # Without these, a plan has no time.
    half_tflops: Rate | None = None
    fp32_tflops: Rate | None = None
    memory_gb_per_s: Rate | None = None
    link_gb_per_s: Rate | None = None  # to the other devices of its node
    network_gb_per_s: Rate | None = None
    host_gb_per_s: Rate | None = None
    gpus_per_node: Count = 8
    device: Literal["cuda", "cpu"] = "cuda"
    # Efficiency factors, the same for every model. docs/planning.md gives the reasons.
    usable_memory: Share = 0.92
    matmul_efficiency: Share = 0.65
    attention_efficiency: Share = 0.35
    memory_efficiency: Share = 0.7
    link_efficiency: Share = 0.75
    compiled_traffic: Share = 0.3
    launch_us: Rate = 10
    hop_us: Rate = 5

    @property
    def usable_bytes(self) -> int:
        return int(self.usable_memory * parse_size(self.memory))


def take_hardware(settings: Settings, config_dir: str | None) -> dict[str, Any]:
    """Removes `hardware` and the keys below it from `settings`. This machine's values have no name."""
    keys = [key for key in settings if key.lstrip("+").partition(".")[0] == "hardware"]
    typed = {key.lstrip("+"): settings.pop(key) for key in keys}
    name = typed.pop("hardware", "local")
    values = {} if name == "local" else load_group("hardware", name, config_dir) | {"name": name}
    values |= {key.removeprefix("hardware."): text for key, text in typed.items()}
    parse_hardware({"name": name, "memory": "1"} | values if name == "local" else values)  # refuse early
    return values


def parse_hardware(values: dict[str, Any]) -> Hardware:
    known = [entry.name for entry in fields(Hardware)]
    for key in values.keys() - known:
        raise unknown("key of hardware", str(key), known)
    try:
        hardware = TypeAdapter(Hardware).validate_python(values)
    except ValidationError as error:
        raise explain(error, "hardware.") from None
    parse_size(hardware.memory)
    return hardware
