"""Makes the plan of one config."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import reduce
from operator import or_

import torch

from distbench.common.units import parse_size
from distbench.config.hardware import Hardware, check_whole_nodes
from distbench.config.schema import Config
from distbench.errors import BadInput, first_line
from distbench.measure.counting import Traffic, by_axis, by_collective
from distbench.measure.idle import describe_idle
from distbench.measure.peak import rate_key
from distbench.models.blueprint import find_blueprint
from distbench.plan.doubts import estimate_step, rests_on
from distbench.plan.kernels import RateUnknown
from distbench.plan.simulate import Trace, assumptions, simulate
from distbench.plan.speed import by_part
from distbench.plan.step import Step, communicated, make_step, model_flops
from distbench.results.health import too_small_a_step
from distbench.results.plan import CANNOT_COMPILE, KINDS, Plan, Speed, judge_memory
from distbench.runtime.fake import fake_group
from distbench.runtime.ranks import Ranks
from distbench.transforms.trainable import changes_parameters
from distbench.workload.prepare import prepare
from distbench.workload.workload import Workload


def prepare_for(config: Config, hardware: Hardware, world_size: int) -> Workload:
    if config.device not in ("auto", hardware.device):
        raise BadInput(f"device={config.device} does not suit hardware={hardware.name}; drop one of them")
    check_whole_nodes(world_size, hardware.gpus_per_node)
    if config.precision == "auto" and hardware.device == "cuda":
        config = replace(config, precision="bf16")
    if (
        config.precision == "fp8"
        and hardware.device == "cuda"
        and hardware.half_tflops
        and not hardware.fp8_tflops
    ):
        raise BadInput(
            f"hardware={hardware.name} has no float8 products; use precision=bf16, or set its fp8_tflops"
        )
    config = replace(config, model=replace(config.model, pretrained=False))  # values change no size
    ranks = Ranks(0, world_size, min(world_size, hardware.gpus_per_node), torch.device("cpu"))
    with _explaining(f"model={config.model.name} does not load"):
        return prepare(config, ranks, stands_for=torch.device(hardware.device))


def model_kind(config: Config) -> str | None:
    """The kind that the model states, or that its config on the hub gives. It builds nothing."""
    with _explaining(f"model={config.model.name} does not load"):
        return find_blueprint(replace(config.model, pretrained=False)).kind


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about fake tensors, or a real run repeats them
            yield
    except BadInput:
        raise
    except Exception as error:  # any model's code may need real values
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise BadInput(f"{failure}, so it cannot be planned: {cause}") from error


def _simulated(workload: Workload, whole: bool = False) -> tuple[Trace, set[str]]:
    failure = f"model={workload.config.model.name} does not run on fake tensors"
    with fake_group(workload.ranks.world_size), _explaining(failure):
        return simulate(workload, whole)


def planned_arms(config: Config) -> list[str]:
    """Of the back ends, only inductor is modelled."""
    return [arm for arm in config.arms if arm == "eager" or config.compile.name == "inductor"]


def planned_step(config: Config, hardware: Hardware, world_size: int) -> Step:
    """The work alone, which any rates can then price."""
    workload = prepare_for(config, hardware, world_size)
    return make_step(_simulated(workload)[0], workload)


def make_plan(config: Config, hardware: Hardware, world_size: int, whole: bool = False) -> Plan:
    workload = prepare_for(config, hardware, world_size)
    config = workload.config
    trace, unread = _simulated(workload, whole)
    idle = describe_idle(unread, workload)
    worst, usage = max(trace.items(), key=lambda entry: entry[1].peak.total())
    peak = usage.peak.total()
    streams: Counter[str] = reduce(or_, (usage.streams for usage in trace.values()))
    arms, step = planned_arms(config), make_step(trace, workload)
    speeds = {arm: _speed(step, workload, hardware, arm) for arm in arms}
    traffic = communicated(step) if world_size > 1 else Traffic()
    collective_bytes, mesh = by_collective(traffic), workload.strategy.mesh
    notes = [*workload.notes, *idle.notes, *assumptions(trace, workload)]
    if cannot_compile(workload):
        notes.append(CANNOT_COMPILE)
    speed, reserved = speeds[arms[-1]], streams.total() if hardware.device == "cuda" else None
    if hardware.device == "cuda":
        notes += too_small_a_step(speed.step_ms, speed.mfu, peak / parse_size(hardware.memory))
    verdict, margin = judge_memory(peak, reserved, hardware.usable_bytes)
    return Plan(
        config=asdict(config),
        hardware=asdict(hardware),
        world_size=world_size,
        levers=list(workload.recipe.levers),
        parameters=workload.facts.parameters or 0,
        trainable_parameters=workload.facts.trainable_parameters,
        idle_parameters=idle.parameters,
        idle_modules=idle.modules,
        peak_memory_bytes=peak,
        peak_phase=worst.phase,
        memory_breakdown={kind: usage.peak[kind] for kind in KINDS},
        reserved_memory_bytes=reserved,
        usable_memory_bytes=hardware.usable_bytes,
        fits=peak <= hardware.usable_bytes,
        communicated_bytes=sum(collective_bytes.values()),
        collective_bytes=collective_bytes,
        tokens_per_s=speed.tokens_per_s,
        eager=speeds["eager"],
        compiled=speeds.get("compiled"),
        leaves_out=_left_out(workload),
        notes=notes,
        data=workload.batches.facts,
        axes=mesh.axes | config.parallel.degrees,
        axis_bytes=by_axis(traffic),
        verdict=verdict,
        margin_bytes=margin,
        tokens_per_s_range=speed.tokens_per_s_range,
        mfu=speed.mfu,
        bound_by=speed.bound_by,
        rests_on=rests_on(hardware),
        wider_because=speed.wider_because,
        global_batch_size=mesh.dp_size * config.rows * config.grad_accum,
    )


def _speed(step: Step, workload: Workload, hardware: Hardware, arm: str) -> Speed:
    try:
        estimate = estimate_step(step, hardware, arm)
    except RateUnknown:
        return Speed(None, None)
    seconds, ends = estimate.timing.seconds, (estimate.shortest_s, estimate.longest_s)
    peak = step.world_size * (_peak_flops(workload, hardware) or 0)
    return Speed(
        step_ms=1000 * seconds,
        tokens_per_s=step.num_tokens / seconds or None,
        tokens_per_s_range=[step.num_tokens / end for end in reversed(ends)] if step.num_tokens else None,
        step_ms_range=[1000 * end for end in ends],
        mfu=model_flops(step, workload) / seconds / peak or None if peak else None,
        bound_by=estimate.timing.bound_by,
        parts_ms={part: 1000 * each for part, each in by_part(estimate.timing.kinds).items()},
        wider_because=estimate.reasons,
    )


def _peak_flops(workload: Workload, hardware: Hardware) -> float | None:
    """Of one rank, as a run would take it for its MFU."""
    tflops = workload.config.peak_tflops or getattr(hardware, rate_key(workload.precision.narrowest))
    return tflops and 1e12 * tflops


def cannot_compile(workload: Workload) -> bool:
    return _has_units_in_graphs(workload) and workload.config.checkpointing != "none"


def _has_units_in_graphs(workload: Workload) -> bool:
    """Whether FSDP's hooks lie inside the compiled blocks, where each of them breaks the graph."""
    config, layout = workload.config, workload.layout
    by_block = "compiled" in config.arms and config.compile.scope == "block"
    return by_block and workload.strategy.shards and layout.has_units_in_blocks


def _left_out(workload: Workload) -> list[str]:
    config = workload.config
    on_gpu, compile_ = config.device != "cpu", config.compile
    memory = (
        "kernel workspaces, fragmentation, the GPU runtime" if on_gpu else "kernel workspaces, Python itself"
    )
    tuned_inductor = compile_.mode != "default" or compile_.freezing or compile_.cpp_wrapper
    applies = {
        f"memory: {memory} (hardware.usable_memory allows for them)": True,
        "memory: the compiled arm's, which is seldom higher; a run needs the eager arm to fit too": (
            compile_.name != "none"
        ),
        "memory: the host's, which holds parameters, gradients and optimizer": config.parallel.cpu_offload,
        "time: start-up, data loading, evaluation, saving, restarts and faulty devices": True,
        "time: the effect of compile.mode, freezing and cpp_wrapper": tuned_inductor,
        f"time: the compiled arm, since only inductor's is modelled and this is {compile_.name}": (
            compile_.name not in ("none", "inductor")
        ),
        "time: that compiling drops the gradients which torchao takes of frozen weights": (
            config.precision == "fp8" and changes_parameters(config) and compile_.name != "none"
        ),
        "time: that each unit inside a block breaks its compiled graph": _has_units_in_graphs(workload),
        "the shorter lengths of compile.dynamic": compile_.dynamic,
        "sequences that end early": config.generates,
    }
    return [text for text, true in applies.items() if true]
